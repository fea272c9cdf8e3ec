"""The tools that load a Megatron checkpoint. They order, name and number some tensors differently."""

from collections.abc import Sequence
from typing import NamedTuple

from reshard.errors import InputError

CORE = "megatron"
BRIDGE = "bridge"
SWIFT = "swift"
SLIME = "slime"
VERL = "verl"


class Loader(NamedTuple):
    title: str
    lists_layers: bool = False  # it gives --moe-layer-freq as a list, so Megatron asks for an MoE's keys by layer
    rank_files: bool = True
    old_mtp_name: bool = False  # it pins a Megatron-LM whose rank files name an MTP layer as megatron-core 0.16 does


LOADERS = {
    CORE: Loader("Megatron-LM"),
    BRIDGE: Loader("Megatron Bridge"),
    SWIFT: Loader("ms-swift", rank_files=False),
    SLIME: Loader("slime", lists_layers=True, old_mtp_name=True),
    VERL: Loader("verl", rank_files=False),
}


class Build(NamedTuple):
    """How one loader builds a family's model."""

    loader: str = CORE
    hybrid: bool = False  # a HybridModel, in which attention and the MLP are a layer each
    tower: str = "visual.visual."  # what comes before the keys of a tower, or the name of a form that TP cuts
    language: str = "language_model."  # what comes before the other keys, beside a tower
    style: str = ""  # where a block's tensors lie in modules of the loader's own, which these are
    # The rest are words, each a name or `name=value`, about Megatron Bridge's run_config.yaml.
    saved_as: str = ""  # the classes, layer specs and settings that together tell the family
    own_settings: str = ""  # settings that every model of the family has, whatever Megatron would make of them
    of_source: bool = False  # the Megatron checkpoint that was opened is held so

    @property
    def model_class(self) -> str:
        return "hybrid" if self.hybrid else "gpt"


USUAL = Build()


def alike(*loaders: str) -> tuple[Build, ...]:
    """For a family that Megatron-LM and these build from megatron-core's standard modules."""
    return tuple(map(Build, (CORE, *loaders)))


def kept(judged: Sequence[Build], loader: str | None, model_class: str | None, ranks: bool) -> Build | None:
    """The source's own build, if it has one that the target can follow and nothing else is asked for."""
    own = next((build for build in judged if build.of_source), None)
    if own is None or loader or model_class not in (None, own.model_class):
        return None
    return own if LOADERS[own.loader].rank_files or not ranks else None


def able(judged: Sequence[Build], ranks: bool) -> list[Build]:
    """The family's builds whose loaders read this format. `ranks` says that it is rank files."""
    return [build for build in judged if not build.of_source and (LOADERS[build.loader].rank_files or not ranks)]


def in_class(judged: Sequence[Build], build: Build, model_class: str | None) -> Build | None:
    """The build as a model of this class, if its loader can make one."""
    if model_class in (None, build.model_class):
        return build
    # megatron-core's own modules have the same names in both of its model classes.
    if build.loader in (CORE, BRIDGE) and any(other.loader == CORE for other in judged):
        return build._replace(hybrid=not build.hybrid)
    return None


def chosen(judged: Sequence[Build], family: str, loader: str | None, model_class: str | None, ranks: bool) -> Build:
    """The build that a target follows."""
    if loader and ranks and not LOADERS[loader].rank_files:
        raise InputError(f"{LOADERS[loader].title} loads no rank files. Use --to megatron.")
    if own := kept(judged, loader, model_class, ranks):
        return own
    usable = able(judged, ranks)
    if not usable:
        raise InputError(f"Only ms-swift builds {family}, and it loads no rank files. Use --to megatron.")
    build = next((build for build in usable if loader in (None, build.loader)), None)
    if build is None:
        raise InputError(
            f"Nothing has shown how {LOADERS[str(loader)].title} holds {family}, so reshard does not write it. "
            f"Use --loader {' or '.join(dict.fromkeys(build.loader for build in usable))}."
        )
    asked = in_class(judged, build, model_class)
    if asked is None:
        raise InputError(
            f"{LOADERS[build.loader].title} builds {family} only as {build.model_class}. Leave out --model-class."
        )
    return asked
