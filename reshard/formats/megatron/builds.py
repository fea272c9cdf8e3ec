"""Which loader's model a checkpoint holds, or is to hold."""

import dataclasses
import itertools
from collections.abc import Callable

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
    builds = model.family.builds
    family = model.family_name or "this model"
    if model.family_name is None and writing.model_class not in (None, builds[0].model_class):
        raise InputError("A model with no family keeps its arguments, and so its class. Leave out --model-class.")
    params = Params(model.arch, loaders.chosen(builds, family, writing.loader, writing.model_class, ranks))
    if unfit := _unfit(params):
        raise InputError(f"Megatron's {params.build.model_class} model cannot hold {unfit}. Leave out --model-class.")
    if model.arch.keyed:
        _require_as_saved(model, params)
    return params


def _require_as_saved(model: Description, params: Params) -> None:
    """A key that no block knows cannot follow the rest to another build's names and layer numbers."""
    own = next((build for build in model.family.builds if build.of_source), model.family.builds[0])
    if _layout(params) != _layout(Params(model.arch, own)):
        raise InputError(
            f"No block knows {some([keyed.key for keyed in model.arch.keyed])}, so the model can be held only as it "
            "was saved. Leave out --loader and --model-class."
        )


def undecided(model: Description, writing: WriteOptions, ranks: bool = False) -> str:
    """The refusal of a target that one of the family's loaders would take for another model, unless one is named."""
    judged = model.family.builds
    if writing.loader or loaders.kept(judged, None, writing.model_class, ranks):
        return ""
    in_class = (loaders.in_class(judged, build, writing.model_class) for build in loaders.able(judged, ranks))
    choices = [build for build in in_class if build]
    distinct: dict[tuple[object, ...], Build] = {}
    for build in choices:
        distinct.setdefault(_layout(Params(model.arch, build)), build)
    for one, other in itertools.combinations(distinct.values(), 2):
        if difference := _silent_difference(model, one, other, ranks):
            names = ", ".join(dict.fromkeys(build.loader for build in choices))
            return (
                f"{LOADERS[one.loader].title} and {LOADERS[other.loader].title} hold {model.family_name} differently: "
                f"{difference}. Say which tool will load the output with --loader, one of: {names}."
            )
    return ""


def _silent_difference(model: Description, one: Build, other: Build, ranks: bool) -> str | None:
    """How the builds differ in a way that a load need not report."""
    if ranks and one.hybrid != other.hybrid:
        return "they number its layers differently, and a load of rank files leaves random what it does not find"
    # The load of a torch_dist stops at a missing key, so there only the names that both have can mislead.
    ours, theirs = (_held(Params(model.arch, build._replace(hybrid=one.hybrid))) for build in (one, other))
    if unlike := [name for name in ours if name in theirs and ours[name] != theirs[name]]:
        return f"they expect other values under equal names, such as {unlike[0]!r}"
    if ranks and (unshared := sorted(ours.keys() ^ theirs.keys())):
        return f"only one has {unshared[0]!r}, and a load of rank files leaves random what it does not find"
    return None


def _held(params: Params) -> dict[str, set[object]]:
    """What the parameters of each name are made of."""
    held: dict[str, set[object]] = {}
    for param in _parameters(params):
        held.setdefault(param.name, set()).add((param.sections, param.encoding))
    return held


def remembering(checkpoint: Checkpoint, build: Build) -> Description:
    """Its model, with the build that it was found in, where builds differ. A target then follows that by default."""
    model = checkpoint.model
    if checkpoint.details.loader is None:
        return model
    builds = (*model.family.builds, build._replace(of_source=True))
    return model._replace(family=dataclasses.replace(model.family, builds=builds))


def to_load(checkpoint: Checkpoint, writing: WriteOptions) -> Build:
    """A Megatron checkpoint's own, if the loader asked for holds it alike. Else what a conversion would write."""
    if checkpoint.details.layer_spec is None:
        return to_write(checkpoint.model, writing).build
    own = saved(checkpoint)
    if not (writing.loader or writing.model_class):
        return own
    given = {"loader": writing.loader or own.loader, "model_class": writing.model_class or own.model_class}
    asked = to_write(checkpoint.model, dataclasses.replace(writing, **given))  # type: ignore[arg-type]
    unlike_keys = asked.listed and checkpoint.details.key_scheme == "stacked"
    if unlike_keys or _layout(asked) != _layout(Params(asked.arch, own)):
        raise InputError(
            f"{checkpoint.store.url} is not held as {LOADERS[asked.build.loader].title} holds a "
            f"{asked.build.model_class} model. Convert it with the same --loader and --model-class first."
        )
    return asked.build


def _unfit(params: Params) -> str | None:
    if not params.build.hybrid:
        return next((one.block.title for one in params.blocks if not one.SUPPORT.gpt_model), None)
    if not params.arch.layers:
        return "a tower alone"
    return next((site.held.blocks[-1].block.title for site in params.decoder if not site.held.letter), None)


def of_keys(
    model: Description, run: SavedRun, unknown: Callable[[Params], int], hybrid: bool, ranks: bool = False
) -> Params:
    """The build that knows the most keys. Where several do, and hold the tensors differently, the args must say."""
    builds = loaders.able(model.family.builds, ranks)
    candidates = [Params(model.arch, build._replace(hybrid=hybrid)) for build in dict.fromkeys(builds or [Build()])]
    said = _named_loader(run)
    candidates.sort(key=lambda params: params.build.loader != said)
    distinct = list({_layout(params): params for params in reversed(candidates)}.values())
    if len(distinct) == 1:
        return candidates[0]
    counts = {params: unknown(params) for params in candidates if params in distinct}
    best = [params for params, count in counts.items() if count == min(counts.values())]
    if len(best) > 1 and not min(counts.values()) and best[0].build.loader != said:
        # ms-swift alone saves no architecture.
        best = [params for params in best if (params.build.loader == SWIFT) != run.has_architecture]
        if len(best) != 1 or not run.has_architecture:
            raise InputError(
                f"Neither its keys nor its arguments show which tool saved this {model.family.model_type} checkpoint, "
                "and the tools order its tensors differently. Export it with the tool that saved it."
            )
    return best[0]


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
    layouts = {_layout(Params(model.arch, other)) for other in {build, *others}}
    if len(layouts) == 1 and model.family.in_core and not build.hybrid:
        return details
    return details._replace(loader=build.loader, model_class=build.model_class)


def saved(checkpoint: Checkpoint) -> Build:
    builds = checkpoint.model.family.builds
    loader = checkpoint.details.loader
    build = next((build for build in builds if build.loader == loader), builds[0])
    return build._replace(hybrid=(checkpoint.details.model_class or build.model_class) == "hybrid")


def as_core(model: Description, build: Build) -> bool:
    """Whether Megatron-LM loads the language model of this build."""
    held = (Params(model.arch, other) for other in (build, build._replace(loader=CORE)))
    return model.family.in_core and len(set(map(_layout, held))) == 1


def _layout(params: Params) -> tuple[object, ...]:
    described = ((p.name, p.key, p.sections, p.parallel, p.encoding, p.keys_apart) for p in _parameters(params))
    return params.build.hybrid, *described


def _parameters(params: Params) -> list[Param]:
    """Those outside the layers, and those of each distinct layer."""
    layers = dict.fromkeys(site.held for _, site in params.sites())
    inside = [param for layer in layers for param in layer.params + layer.expert]
    return [*Tower(params).single, *params.final, *inside]
