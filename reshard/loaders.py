"""The tools that load a Megatron checkpoint. They order, name and number some tensors differently."""

from collections.abc import Sequence
from typing import NamedTuple

from reshard.errors import InputError

CORE, BRIDGE, SWIFT, SLIME, VERL = "megatron", "bridge", "swift", "slime", "verl"


class Loader(NamedTuple):
    title: str
    key_scheme: str = "auto"
    rank_files: bool = True


LOADERS = {
    CORE: Loader("Megatron-LM"),
    BRIDGE: Loader("Megatron Bridge"),
    SWIFT: Loader("ms-swift", rank_files=False),
    SLIME: Loader("slime", key_scheme="per-layer"),  # its scripts give --moe-layer-freq as a list
    VERL: Loader("verl"),
}


class Build(NamedTuple):
    """How one loader builds a family's model."""

    loader: str = CORE
    hybrid: bool = False  # a HybridModel, in which attention and the MLP are a layer each
    tower: str = "visual.visual."  # what comes before the keys of a tower, or the name of a form that TP cuts
    config_class: str = ""  # Megatron Bridge's, in a run_config.yaml, where only this family has it
    own_settings: str = ""  # the names of those in that class that a config of the family fixes

    @property
    def model_class(self) -> str:
        return "hybrid" if self.hybrid else "gpt"


USUAL = Build()


def chosen(judged: Sequence[Build], family: str, loader: str | None, model_class: str | None, ranks: bool) -> Build:
    """The build that a target follows. `ranks` says that it is rank files."""
    if loader and ranks and not LOADERS[loader].rank_files:
        raise InputError(f"{LOADERS[loader].title} loads no rank files. Use --to megatron.")
    usable = [build for build in judged if LOADERS[build.loader].rank_files or not ranks]
    if not usable:
        raise InputError(f"Only ms-swift builds {family}, and it loads no rank files. Use --to megatron.")
    build = next((build for build in usable if loader in (None, build.loader)), None)
    if build is None:
        raise InputError(
            f"Nothing has shown how {LOADERS[str(loader)].title} holds {family}, so reshard does not write it. "
            f"Use --loader {' or '.join(dict.fromkeys(build.loader for build in usable))}."
        )
    if model_class in (None, build.model_class):
        return build
    # megatron-core's own modules have the same names in both of its model classes.
    if build.loader not in (CORE, BRIDGE) or not any(other.loader == CORE for other in judged):
        raise InputError(
            f"{LOADERS[build.loader].title} builds {family} only as {build.model_class}. Leave out --model-class."
        )
    return build._replace(hybrid=not build.hybrid)
