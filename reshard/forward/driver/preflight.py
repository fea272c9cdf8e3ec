"""Refuse what would stop a forward check before any weight is read, so that a conversion can ask before it writes."""

from collections.abc import Callable

from reshard.dtypes import DTYPES
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.adapters.read import read_adapter
from reshard.forward.driver import accepted, sizing
from reshard.forward.driver.saved import as_saved
from reshard.forward.driver.session import Session
from reshard.forward.group import Group
from reshard.forward.records import Run
from reshard.forward.request import MEGATRON, Side
from reshard.layout import Layout

# What Megatron's InternViT and LLaVA models compute, whatever the config says.
_TOWER = {"hidden_act": "gelu", "use_mean_pooling": True, "use_absolute_position_embeddings": True, "num_channels": 3}
_JOIN = {"projector_hidden_act": "gelu", "vision_feature_select_strategy": "default", "downsample_ratio": 0.5}


def require_checkable(side: Side, other_format: str, prompt: str | None) -> None:
    """From headers alone."""
    config = side.config
    formats = {side.format, other_format}
    if "nanotron" in formats and (configs.has_tower(config) or configs.is_classifier(config)):
        raise InputError("The forward check runs nanotron's language models only. Use --verify bytes.")
    if configs.has_tower(config) and configs.is_classifier(config):
        raise InputError("The forward check runs no classifier with a vision tower. Use --verify bytes.")
    if configs.is_tower(config) and prompt is not None:
        raise InputError("A vision tower reads no text, and is checked on a seeded random image. Leave --prompt out.")
    if config.get("model_type") in (*configs.TOWERS, *configs.LLAVA) and formats != {"hf"}:
        _require_megatron_alike(config)
    if (side.format in MEGATRON) != (other_format in MEGATRON):
        accepted.require_separable(side)
    if side.adapter:
        read_adapter(side)


def _require_megatron_alike(config: configs.Config) -> None:
    whole = configs.native(config)
    tower = whole.get("vision_config") or whole
    settings = [(name, tower.get(name, value), value) for name, value in _TOWER.items()]
    if not configs.is_tower(config):
        settings += [(name, whole.get(name, value), value) for name, value in _JOIN.items()]
        settings.append(("ps_version", config.get("ps_version", "v2"), "v2"))
        if (layer := whole.get("vision_feature_layer", -1)) != tower.get("num_hidden_layers"):
            settings.append(("select_layer" if "select_layer" in config else "vision_feature_layer", layer, -1))
    for name, value, only in settings:
        if value != only:
            raise InputError(
                f"The config sets {name} to {value!r}, and Megatron's vision model computes {only!r} only, so the "
                "forward check cannot compare the two. Use --verify bytes."
            )


def dry_run(group: Group, a: Side, b: Side, runs: tuple[Run, Run], log: Callable[[str], None]) -> Session:
    """One rank builds both models without weights, and is left with `a` open. `b` need not be written yet."""
    a, b = accepted.shared(a, b)
    a, _ = as_saved(a)
    a, b = accepted.left_out(a, b), accepted.left_out(b, a)
    session = Session(group, 1, group.capacity().gpus > 0)
    for warning in session.warnings:
        log(f"warning: {warning}")
    for side, run in zip((a, b), runs, strict=True):
        session.everywhere("dry_run", side, run, group.meeting_point())
    session.open(a, Run(Layout(), 1))
    return session


def require_room(session: Session, side: Side, run: Run) -> None:
    machine = session.machines[0]
    free, where = (machine.free, "") if machine.gpu_free is None else (machine.gpu_free, "the GPU of ")
    need = sizing.step_elements(side) * DTYPES[run.dtype].size // run.layout.tp
    if need > free:
        raise InputError(
            f"A rank of the forward check holds {need / 2**30:.1f} GiB at once, and {where}{machine.name} has "
            f"{free / 2**30:.1f} GiB free. {'Use --device cpu' if where else 'Free some'}, or use a larger machine."
        )


def require_source(session: Session, side: Side, prompt: str | None) -> None:
    """A conversion's target gets its tokenizer from the source, and cannot pass where the source does not load."""
    if prompt is not None:
        session.first("prompt", (side,), prompt)
    if problems := session.problems:
        raise InputError(
            f"The forward check cannot load {side.store.url}. {problems[0].message} Repair it, or use --verify bytes."
        )
