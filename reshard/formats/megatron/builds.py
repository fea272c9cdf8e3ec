"""Which loader's model a checkpoint holds, or is to hold."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from reshard import loaders
from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint, Description
from reshard.formats.megatron.params import Params
from reshard.formats.megatron.tower import Tower
from reshard.formats.target import WriteOptions
from reshard.loaders import BRIDGE, CORE, LOADERS, SWIFT, Build

RECORDED = "reshard_loader"  # in the args that we save, where the loaders differ


def to_write(model: Description, writing: WriteOptions, ranks: bool = False) -> Params:
    builds, family = model.family.builds, model.family_name or "this model"
    if model.family_name is None and writing.model_class not in (None, builds[0].model_class):
        raise InputError("A model with no family keeps its arguments, and so its class. Leave out --model-class.")
    params = Params(model.arch, loaders.chosen(builds, family, writing.loader, writing.model_class, ranks))
    if unfit := _unfit(params):
        raise InputError(f"Megatron's {params.build.model_class} model cannot hold {unfit}. Leave out --model-class.")
    return params


def to_load(checkpoint: Checkpoint, writing: WriteOptions) -> Build:
    """A Megatron checkpoint's own, if the loader asked for holds it alike. Else what a conversion would write."""
    if "layer_spec" not in checkpoint.details:
        return to_write(checkpoint.model, writing).build
    own = saved(checkpoint)
    if not (writing.loader or writing.model_class):
        return own
    given = {"loader": writing.loader or own.loader, "model_class": writing.model_class or own.model_class}
    asked = to_write(checkpoint.model, dataclasses.replace(writing, **given))  # type: ignore[arg-type]
    unlike_keys = asked.listed and checkpoint.details.get("key_scheme") == "stacked"
    if unlike_keys or _layout(asked) != _layout(Params(asked.arch, own)):
        raise InputError(
            f"{checkpoint.store.url} is not held as {LOADERS[asked.build.loader].title} holds a "
            f"{asked.build.model_class} model. Convert it with the same --loader and --model-class first."
        )
    return asked.build


def _unfit(params: Params) -> str | None:
    if not params.build.hybrid:
        return next((one.block.title for one in params.blocks if not one.IN_GPT), None)
    if not params.arch.layers:
        return "a tower alone"
    return next((site.held.blocks[-1].block.title for site in params.decoder if not site.held.letter), None)


def of_keys(
    model: Description, args: Mapping[str, Any], unknown: Callable[[Params], int], hybrid: bool, ranks: bool = False
) -> Params:
    """The build that knows the most keys. Where several do, and hold the tensors differently, the args must say."""
    builds = [build for build in model.family.builds if LOADERS[build.loader].rank_files or not ranks]
    candidates = [Params(model.arch, build._replace(hybrid=hybrid)) for build in dict.fromkeys(builds or [Build()])]
    said = args.get(RECORDED) or (SWIFT if "swift_version" in args else BRIDGE if "_target_" in args else None)
    candidates.sort(key=lambda params: params.build.loader != said)
    distinct = list({_layout(params): params for params in reversed(candidates)}.values())
    if len(distinct) == 1:
        return candidates[0]
    counts = {params: unknown(params) for params in candidates if params in distinct}
    best = [params for params, count in counts.items() if count == min(counts.values())]
    if len(best) > 1 and not min(counts.values()) and best[0].build.loader != said:
        # ms-swift alone saves no architecture.
        best = [params for params in best if (params.build.loader == SWIFT) != ("num_layers" in args)]
        if len(best) != 1 or "num_layers" not in args:
            raise InputError(
                f"Neither its keys nor its arguments show which tool saved this {model.family.model_type} checkpoint, "
                "and the tools order its tensors differently. Export it with the tool that saved it."
            )
    return best[0]


def details(model: Description, build: Build) -> dict[str, str]:
    """Nothing, where every loader holds the model alike, as a GPTModel."""
    alike = len({_layout(Params(model.arch, other)) for other in {build, *model.family.builds}}) == 1
    return (
        {}
        if alike and model.family.in_core and not build.hybrid
        else {"loader": build.loader, "model_class": build.model_class}
    )


def saved(checkpoint: Checkpoint) -> Build:
    builds, loader = checkpoint.model.family.builds, checkpoint.details.get("loader")
    build = next((build for build in builds if build.loader == loader), builds[0])
    return build._replace(hybrid=checkpoint.details.get("model_class", build.model_class) == "hybrid")


def as_core(model: Description, build: Build) -> bool:
    """Whether Megatron-LM loads the language model of this build."""
    held = (Params(model.arch, other) for other in (build, build._replace(loader=CORE)))
    return model.family.in_core and len(set(map(_layout, held))) == 1


def _layout(params: Params) -> tuple[object, ...]:
    def described() -> Iterator[object]:
        layers = dict.fromkeys(site.held for _, site in params.sites())
        inside = [param for layer in layers for param in layer.params + layer.expert]
        for param in (*Tower(params).single, *params.final, *inside):
            yield param.name, param.key, param.sections, param.parallel, param.encoding, param.keys_apart

    return params.build.hybrid, *described()
