"""What the towers that are kept whole share. Each family lists its own tensors, by their keys."""

from collections.abc import Callable, Iterator

from reshard.families import fields
from reshard.families.family import Config, Field
from reshard.vision import Shapes, WholeTower


def whole(shapes: Callable[[Config, Config, int], Shapes], buffers: tuple[str, ...] = ()) -> Field:
    """A joint field. `shapes` takes the whole config, the tower's, and the language model's width.

    `buffers` are the endings of the names of those tensors that are no parameters.
    """

    def read(config: Config, known: Config) -> Config:
        tensors = tuple(shapes(config, config.get("vision_config") or {}, known["hidden"]))
        of_buffers = tuple(f"vision.{name}" for name, _ in tensors if name.endswith(buffers))
        return {"vision": WholeTower(tensors, buffers=of_buffers)}

    return Field(read, lambda arch: {})


def sizes(config: Config, **defaults: int) -> list[int]:
    return [fields.count(config, name, default=default) for name, default in defaults.items()]


def layers(prefix: str, config: Config, default: int, name: str = "num_hidden_layers") -> Iterator[str]:
    """The prefix of each layer."""
    count = fields.count(config, name, fields.MAX_COUNT["layers"], default)
    return (f"{prefix}.{i}" for i in range(count))


def weight(prefix: str, modules: str, *shape: int) -> Shapes:
    """A weight of this shape for each module. `modules` are names with spaces between them."""
    return ((f"{prefix}.{module}.weight".lstrip("."), shape) for module in modules.split())


def biased(prefix: str, modules: str, *shape: int) -> Shapes:
    for name, _ in weight(prefix, modules):
        yield name, shape
        yield name.removesuffix("weight") + "bias", shape[:1]


def mlp(prefix: str, hidden: int, ffn: int, first: str = "mlp.fc1", second: str = "mlp.fc2") -> Shapes:
    yield from biased(prefix, first, ffn, hidden)
    yield from biased(prefix, second, hidden, ffn)
