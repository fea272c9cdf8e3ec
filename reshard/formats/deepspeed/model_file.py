"""A step's *_model_states.pt: the module's tensors, which parameters the optimizer has, and the engine's counters."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob, whole_numbers
from reshard.containers.sharded import Array
from reshard.dtypes import main_dtype
from reshard.errors import InputError
from reshard.formats.deepspeed.files import MODEL_OF_RANK
from reshard.formats.deepspeed.partitions import by_parameter
from reshard.formats.format import Files
from reshard.formats.trainers.ranks import require_ranks
from reshard.pieces import Shape
from reshard.storage import Reader
from reshard.storage.parallel import for_each

ROUND_ROBIN = "round_robin_gradients"
_AUTO_EP = ("ds_autoep_layers", "autoep_layers")  # under either name


class ModelFile(NamedTuple):
    """Under stage 3 it is the first rank's. What is missing or of another type raises a builtin error."""

    archive: torchzip.Archive

    @classmethod
    def read(cls, store: Reader, files: Files, path: str) -> "ModelFile":
        return cls(torchzip.read_archive(store, path, files[path]))

    @property
    def state(self) -> dict[str, Any]:
        return unpickle.fields(self.archive.value)

    @property
    def is_of_a_rank(self) -> bool:
        return self.archive.path == MODEL_OF_RANK.format(0)

    @property
    def partitions(self) -> list[dict[str, Shape]]:
        """The trained parameters of each flat vector: a parameter group, or under stage 3 a part of one."""
        return [_shapes(group) for group in self.state.get("param_shapes") or ()]

    @property
    def trained(self) -> dict[str, Shape]:
        return {key: shape for partition in self.partitions for key, shape in partition.items()}

    @property
    def aliases(self) -> dict[str, str]:
        """The first key of each parameter that is tied to another."""
        return dict(self.state.get("shared_params") or {})

    @property
    def module(self) -> dict[str, unpickle.Tensor]:
        return {key: value for key, value in self.state["module"].items() if isinstance(value, unpickle.Tensor)}

    @property
    def buffers(self) -> dict[str, Blob]:
        names = set(self.state.get("buffer_names") or ())
        return {key: self.archive.blob(tensor) for key, tensor in self.module.items() if key in names}

    @property
    def fragments(self) -> dict[str, unpickle.Tensor]:
        """This rank's share of each frozen parameter."""
        return dict(self.state.get("frozen_param_fragments") or {})

    @property
    def frozen(self) -> dict[str, Shape]:
        return _shapes(self.state.get("frozen_param_shapes"))

    @property
    def dtype(self) -> str | None:
        """The type in which the run computed. Under stage 3 the module's parameters are empty, but have it."""
        trained = self.trained
        return main_dtype((tensor.dtype, 1) for key, tensor in self.module.items() if key in trained)

    @property
    def is_round_robin(self) -> bool:
        """Whether stage 1 or 2 shuffles each group. Where only the config's path was saved, the order shows it."""
        if self.is_of_a_rank:
            return False
        config = self.state.get("ds_config")
        if isinstance(config, dict):
            return bool(unpickle.fields(config.get("zero_optimization")).get(ROUND_ROBIN))
        module = self.module
        return any([key for key in module if key in shapes] != list(shapes) for shapes in self.partitions)

    def parameter_storages(self) -> dict[str, str]:
        """The type of each storage that holds parameters and no buffer, by its key."""
        buffers = self.buffers
        tensors = (*self.module.values(), *self.fragments.values())
        of_buffers = {tensor.key for key, tensor in self.module.items() if key in buffers}
        return {tensor.key: tensor.dtype for tensor in tensors if tensor.key not in of_buffers}

    def with_aliases(self, arrays: dict[str, Array]) -> dict[str, Array]:
        return arrays | {alias: arrays[key] for alias, key in self.aliases.items() if key in arrays}


def refuse_auto_ep(store: Reader, files: Files) -> None:
    """Under ZeRO 3 its files have the usual names, but each holds other experts, cut among fewer ranks."""
    path = MODEL_OF_RANK.format(0)
    if path in files and any(map(ModelFile.read(store, files, path).state.get, _AUTO_EP)):
        raise InputError(
            f"{store.url} was saved with AutoEP, which shares the experts out among the ranks, and reshard reads "
            "DeepSpeed's ZeRO alone. Join them with DeepSpeed's ds_to_universal.py, and export from that."
        )


def frozen_of_ranks(store: Reader, files: Files, frozen: dict[str, Shape], ranks: int) -> dict[str, Array]:
    """Stage 3 cuts frozen parameters among the ranks' model files."""

    def fragments(path: str) -> list[Blob]:
        model = ModelFile.read(store, files, path)
        held = model.fragments
        return [model.archive.blob(held[key]) for key in frozen]

    paths = require_ranks(store, files, [MODEL_OF_RANK.format(rank) for rank in range(ranks)])
    shares = for_each(store, fragments, paths)
    return by_parameter(frozen, shares) if frozen else {}


def _shapes(named: Any) -> dict[str, Shape]:
    return {str(key): whole_numbers(shape) for key, shape in (named or {}).items()}


class SavedAdam(NamedTuple):
    """The optimizer's state as either form has it, with its settings still as they were unpickled."""

    moments: dict[str, dict[str, Array]]  # by role, and then by key
    archive: torchzip.Archive  # of the settings
    settings: Mapping[str, Any]  # the loss scaler and the like
    groups: Any
    steps: list[int | float | None]  # of each partition. A float was saved as a tensor


class ZeroSave(NamedTuple):
    model: ModelFile
    arrays: dict[str, Array]
    stage: str = ""  # of ZeRO, if the optimizer's files are there
    adam: Callable[[], SavedAdam] | None = None
