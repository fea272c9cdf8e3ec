"""Which loader's model a checkpoint holds, or is to hold."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable

from reshard import loaders
from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.saved_run import SavedRun, Saver
from reshard.checkpoint.target import WriteOptions
from reshard.errors import InputError, some
from reshard.formats.megatron.params import Param, Params
from reshard.formats.megatron.towers.tower import Tower
from reshard.loaders import BRIDGE, CORE, LOADERS, SWIFT, Build

RECORDED = "reshard_loader"  # in the args that we save, where the loaders differ


def to_write(model: Description, writing: WriteOptions, ranks: bool = False) -> Params:
    """The parameters of a target, as the loader that is asked for builds them. `ranks` is for rank files."""
    builds = model.family.builds
    if model.family_name is None and writing.model_class not in (None, builds[0].model_class):
        raise InputError("A model with no family keeps its arguments, and so its class. Leave out --model-class.")
    build = loaders.chosen(builds, model.family_name or "this model", writing.loader, writing.model_class, ranks)
    params = Params(model.arch, build)
    if unfit := _unfit(params):
        raise InputError(f"Megatron's {build.model_class} model cannot hold {unfit}. Leave out --model-class.")
    if model.arch.keyed:
        _require_as_saved(model, params)
    return params


def _unfit(params: Params) -> str | None:
    """For a message: what the build's class of model cannot hold, if anything."""
    if not params.build.hybrid:
        return next((block.block.title for block in params.blocks if not block.SUPPORT.gpt_model), None)
    if not params.arch.layers:
        return "a tower alone"
    return next((site.module.blocks[-1].block.title for site in params.decoder if not site.module.letter), None)


def _require_as_saved(model: Description, params: Params) -> None:
    """Refuse another build for a key that no block knows. It cannot follow the rest to other names and numbers."""
    of_source = next((build for build in model.family.builds if build.of_source), model.family.builds[0])
    if _arrangement(params) != _arrangement(Params(model.arch, of_source)):
        raise InputError(
            f"No block knows {some([keyed.key for keyed in model.arch.keyed])}, so the model can be held only as it "
            "was saved. Leave out --loader and --model-class."
        )


def undecided(model: Description, writing: WriteOptions, ranks: bool = False) -> str:
    """The refusal of a target that one of the family's loaders would take for another model, unless one is named."""
    tested = model.family.builds
    if writing.loader or loaders.kept(tested, None, writing.model_class, ranks):
        return ""
    in_class = (loaders.in_class(tested, build, writing.model_class) for build in loaders.able(tested, ranks))
    choices = [build for build in in_class if build]
    distinct = _distinct(Params(model.arch, build) for build in choices)
    for one, other in itertools.combinations((params.build for params in distinct), 2):
        if difference := _silent_difference(model, one, other, ranks):
            names = ", ".join(dict.fromkeys(build.loader for build in choices))
            return (
                f"{LOADERS[one.loader].title} and {LOADERS[other.loader].title} hold {model.family_name} differently: "
                f"{difference}. Say which tool will load the output with --loader, one of: {names}."
            )
    return ""


def _distinct(candidates: Iterable[Params]) -> list[Params]:
    """The first of each group that holds the tensors alike."""
    first: dict[tuple[object, ...], Params] = {}
    for params in candidates:
        first.setdefault(_arrangement(params), params)
    return list(first.values())


def _silent_difference(model: Description, one: Build, other: Build, ranks: bool) -> str | None:
    """How the builds differ in a way that a load need not report."""
    if ranks and one.hybrid != other.hybrid:
        return "they number its layers differently, and a load of rank files leaves random what it does not find"
    # The load of a torch_dist stops at a missing key, so there only the names that both have can mislead.
    first = _contents(Params(model.arch, one))
    second = _contents(Params(model.arch, other._replace(hybrid=one.hybrid)))
    unlike = [name for name in first if name in second and first[name] != second[name]]
    if unlike:
        return f"they expect other values under equal names, such as {unlike[0]!r}"
    unshared = first.keys() ^ second.keys()
    if ranks and unshared:
        return f"only one has {min(unshared)!r}, and a load of rank files leaves random what it does not find"
    return None


def _contents(params: Params) -> dict[str, set[object]]:
    """What the parameters of each name are made of."""
    contents: dict[str, set[object]] = {}
    for param in _parameters(params):
        contents.setdefault(param.name, set()).add((param.sections, param.encoding))
    return contents


def remembering(checkpoint: Checkpoint, build: Build) -> Description:
    """Its model, with the build that it was found in, where builds differ. A target then follows that by default."""
    model = checkpoint.model
    if checkpoint.details.loader is None:
        return model
    builds = (*model.family.builds, build._replace(of_source=True))
    return model._replace(family=dataclasses.replace(model.family, builds=builds))


def to_load(checkpoint: Checkpoint, writing: WriteOptions) -> Build:
    """A Megatron checkpoint's own build, if the loader asked for holds it alike. Else what a conversion would write."""
    if checkpoint.details.layer_spec is None:
        return to_write(checkpoint.model, writing).build
    as_saved = saved(checkpoint)
    if not writing.loader and not writing.model_class:
        return as_saved
    writing = dataclasses.replace(
        writing, loader=writing.loader or as_saved.loader, model_class=writing.model_class or as_saved.model_class
    )
    asked = to_write(checkpoint.model, writing)
    unlike_keys = asked.listed and checkpoint.details.key_scheme == "stacked"
    if unlike_keys or _arrangement(asked) != _arrangement(Params(asked.arch, as_saved)):
        raise InputError(
            f"{checkpoint.store.url} is not held as {LOADERS[asked.build.loader].title} holds a "
            f"{asked.build.model_class} model. Convert it with the same --loader and --model-class first."
        )
    return asked.build


def of_keys(
    model: Description, run: SavedRun, unknown: Callable[[Params], int], hybrid: bool, ranks: bool = False
) -> Params:
    """The build that knows the most keys. Where several do, and hold the tensors differently, the args must say."""
    builds = loaders.able(model.family.builds, ranks) or [Build()]
    candidates = [Params(model.arch, build._replace(hybrid=hybrid)) for build in dict.fromkeys(builds)]
    named = _named_loader(run)
    candidates.sort(key=lambda params: params.build.loader != named)
    distinct = _distinct(candidates)
    if len(distinct) == 1:
        return distinct[0]
    counts = {params: unknown(params) for params in distinct}
    fewest = min(counts.values())
    best = [params for params in distinct if counts[params] == fewest]
    if len(best) == 1 or fewest > 0 or best[0].build.loader == named:  # unknown keys are refused by name later
        return best[0]
    if run.has_architecture:  # which ms-swift alone does not save
        others = [params for params in best if params.build.loader != SWIFT]
        if len(others) == 1:
            return others[0]
    raise InputError(
        f"Neither its keys nor its arguments show which tool saved this {model.family.model_type} checkpoint, "
        "and the tools order its tensors differently. Export it with the tool that saved it."
    )


def _named_loader(run: SavedRun) -> str | None:
    """The tool that saved the run, where its settings say."""
    if run.args.get(RECORDED):
        return str(run.args[RECORDED])
    if "swift_version" in run.args:
        return SWIFT
    if run.saver is Saver.BRIDGE:
        return BRIDGE
    return None


def with_build(details: FormatDetails, model: Description, build: Build) -> FormatDetails:
    """The details with the build's loader and class, unless every loader holds the model alike, as a GPTModel."""
    others = loaders.able(model.family.builds, ranks=False)
    arrangements = {_arrangement(Params(model.arch, other)) for other in {build, *others}}
    if len(arrangements) == 1 and model.family.in_core and not build.hybrid:
        return details
    return details._replace(loader=build.loader, model_class=build.model_class)


def saved(checkpoint: Checkpoint) -> Build:
    """The build that a checkpoint was found in."""
    builds = checkpoint.model.family.builds
    details = checkpoint.details
    build = next((build for build in builds if build.loader == details.loader), builds[0])
    model_class = details.model_class or build.model_class
    return build._replace(hybrid=model_class == "hybrid")


def saved_params(checkpoint: Checkpoint) -> Params:
    return Params(checkpoint.model.arch, saved(checkpoint))


def as_core(model: Description, build: Build) -> bool:
    """Whether Megatron-LM loads the language model of this build."""
    if not model.family.in_core:
        return False
    return _arrangement(Params(model.arch, build)) == _arrangement(Params(model.arch, build._replace(loader=CORE)))


def _arrangement(params: Params) -> tuple[object, ...]:
    """A value that is equal for two builds only if they hold every tensor alike."""
    described = [
        (param.name, param.key, param.sections, param.parallel, param.encoding, param.keys_apart)
        for param in _parameters(params)
    ]
    return params.build.hybrid, *described


def _parameters(params: Params) -> list[Param]:
    """Those outside the layers, and those of each distinct layer."""
    layers = dict.fromkeys(site.module for _, site in params.sites())
    inside = [param for layer in layers for param in layer.params + layer.expert]
    return [*Tower(params).single, *params.final, *inside]
