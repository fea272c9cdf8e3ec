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
    builds_with: str = ""  # the loader whose code makes its model from a config, if that is another


LOADERS = {
    CORE: Loader("Megatron-LM"),
    BRIDGE: Loader("Megatron Bridge"),
    SWIFT: Loader("ms-swift", rank_files=False),
    SLIME: Loader("slime", lists_layers=True, old_mtp_name=True),
    VERL: Loader("verl", rank_files=False, builds_with=BRIDGE),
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
    lists_layers: bool = False  # as a Loader's, for this family alone
    of_source: bool = False  # the Megatron checkpoint that was opened is held so
    mtp: bool = True  # it builds the MTP layers that the family has
    moved: tuple[tuple[str, str], ...] = ()  # modules of a whole tower, each with the loader's other name for it
    omits: tuple[str, ...] = ()  # modules of a whole tower that it does not build, and so does not save
    wrapped: bool = False  # `language` comes before the keys even with no tower

    @property
    def model_class(self) -> str:
        return "hybrid" if self.hybrid else "gpt"


USUAL = Build()


def alike(*loaders: str) -> tuple[Build, ...]:
    """The builds of a family that Megatron-LM and these loaders make of megatron-core's standard modules."""
    return tuple(map(Build, (CORE, *loaders)))


def listing_layers(*builds: Build) -> tuple[Build, ...]:
    """The builds of a family whose dense layers come first. Its loaders list the layers even where none is dense."""
    return tuple(build._replace(lists_layers=build.loader != CORE) for build in builds)


def kept(builds: Sequence[Build], loader: str | None, model_class: str | None, ranks: bool) -> Build | None:
    """The source's own build, if it has one that the target can follow and nothing else is asked for."""
    if loader:
        return None
    for build in builds:
        if build.of_source:
            fits = model_class in (None, build.model_class) and _can_load(build.loader, ranks)
            return build if fits else None
    return None


def able(builds: Sequence[Build], ranks: bool) -> list[Build]:
    """The family's builds whose loaders read this format. `ranks` says that it is rank files."""
    return [build for build in builds if not build.of_source and _can_load(build.loader, ranks)]


def in_class(builds: Sequence[Build], build: Build, model_class: str | None) -> Build | None:
    """The build as a model of this class, if its loader can make one."""
    if model_class in (None, build.model_class):
        return build
    # megatron-core's own modules have the same names in both of its model classes.
    if build.loader in (CORE, BRIDGE) and any(other.loader == CORE for other in builds):
        return build._replace(hybrid=not build.hybrid)
    return None


def chosen(builds: Sequence[Build], family: str, loader: str | None, model_class: str | None, ranks: bool) -> Build:
    """The build that a target follows."""
    if loader and not _can_load(loader, ranks):
        raise InputError(f"{LOADERS[loader].title} loads no rank files. Use --to megatron.")
    if of_source := kept(builds, loader, model_class, ranks):
        return of_source
    usable = able(builds, ranks)
    if not usable:
        raise InputError(f"Only ms-swift builds {family}, and it loads no rank files. Use --to megatron.")
    build = next((build for build in usable if loader in (None, build.loader)), None)
    if build is None:
        choices = dict.fromkeys(build.loader for build in usable)
        raise InputError(
            f"Nothing has shown how {LOADERS[str(loader)].title} holds {family}, so reshard does not write it. "
            f"Use --loader {' or '.join(choices)}."
        )
    asked = in_class(builds, build, model_class)
    if asked is None:
        raise InputError(
            f"{LOADERS[build.loader].title} builds {family} only as {build.model_class}. Leave out --model-class."
        )
    return asked


def _can_load(loader: str, ranks: bool) -> bool:
    return LOADERS[loader].rank_files or not ranks
