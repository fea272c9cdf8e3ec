"""Refuse what would stop a forward check before any weight is read, so that a conversion can ask before it writes."""

from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.adapters.read import read_adapter
from reshard.forward.driver import accepted, sizing
from reshard.forward.driver.data import SURROGATE
from reshard.forward.driver.pacing import Log
from reshard.forward.driver.saved import as_saved
from reshard.forward.driver.session import Assignment, Session
from reshard.forward.group import Group
from reshard.forward.records import RunSpec
from reshard.forward.request import MEGATRON, Side
from reshard.layout import Layout

# What Megatron's InternViT and LLaVA models compute, whatever the config says.
_TOWER = {"hidden_act": "gelu", "use_mean_pooling": True, "use_absolute_position_embeddings": True, "num_channels": 3}
_JOIN = {"projector_hidden_act": "gelu", "vision_feature_select_strategy": "default", "downsample_ratio": 0.5}


def require_checkable(side: Side, other_format: str, prompt: str | None) -> None:
    """Refuse a side that, by its config and its headers, cannot be compared with one of the other format."""
    config = side.config
    formats = {side.format, other_format}
    if "nanotron" in formats and (configs.has_tower(config) or configs.is_classifier(config)):
        raise InputError("The forward check runs nanotron's language models only. Use --verify bytes.")
    if configs.is_tower(config) and prompt is not None:
        raise InputError("A vision tower reads no text, and is checked on a seeded random image. Leave --prompt out.")
    if prompt is not None and SURROGATE.search(prompt):
        raise InputError("--prompt is not UTF-8, so no tokenizer takes it. Give it in that encoding.")
    is_internvit = configs.model_type(config).tower in (configs.TowerKind.ALONE, configs.TowerKind.LLAVA)
    if is_internvit and formats != {"hf"}:
        _require_megatron_alike(config)
    if side.is_megatron != (other_format in MEGATRON):
        accepted.require_separable(side)
    if side.adapter:
        read_adapter(side)


def _require_megatron_alike(config: configs.Config) -> None:
    """Refuse an InternViT or InternVL whose config asks for what Megatron's vision model does not compute."""
    model = configs.native(config)
    tower = model.get("vision_config") or model
    _require_values(tower, _TOWER)
    if configs.is_tower(config):
        return
    _require_values(model, _JOIN)
    _require_values(config, {"ps_version": "v2"})
    feature_layer = model.get("vision_feature_layer", -1)
    if feature_layer != tower.get("num_hidden_layers"):  # which is the last too
        name = "select_layer" if "select_layer" in config else "vision_feature_layer"
        _require_values({name: feature_layer}, {name: -1})


def _require_values(config: configs.Config, computed: configs.Config) -> None:
    for name, only in computed.items():
        if config.get(name, only) != only:
            raise InputError(
                f"The config sets {name} to {config[name]!r}, and Megatron's vision model computes {only!r} only, so "
                "the forward check cannot compare the two. Use --verify bytes."
            )


def dry_run(group: Group, a: Side, b: Side, runs: sizing.RunPair, log: Log) -> tuple[Session, Side]:
    """One rank builds both models without weights. `b` need not be written yet. Returns `a` as it will run."""
    a, b = accepted.shared(a, b)
    a, _ = as_saved(a)
    sides = (accepted.left_out(a, b), accepted.left_out(b, a))
    session = Session(group, 1, min(1, group.capacity().gpus))
    for warning in session.warnings:
        log(f"warning: {warning}")
    for side, run in zip(sides, runs, strict=True):
        session.first("dry_run", side, run, group.meeting_point())
    return session, sides[0]


def require_room(session: Session, side: Side, run: RunSpec) -> None:
    """Refuse a side whose largest step does not fit on the first rank."""
    machine = session.machines[0]
    if machine.gpu_free is None:
        free = machine.free
        place = machine.name
        remedy = "Free some"
    else:
        free = machine.gpu_free
        place = f"the GPU of {machine.name}"
        remedy = "Use --device cpu"
    need = sizing.step_bytes(side, run)
    if need > free:
        raise InputError(
            f"A rank of the forward check holds {need / 2**30:.1f} GiB at once, and {place} has "
            f"{free / 2**30:.1f} GiB free. {remedy}, or use a larger machine."
        )


def require_source(session: Session, side: Side, prompt: str | None) -> None:
    """Refuse a conversion's source that does not load, or whose tokenizer, which the target gets, takes no prompt."""
    if prompt is not None:
        session.first("prompt", (side,), prompt)
    (opened,) = session.open(Assignment(side, RunSpec(Layout(), 1, one_expert=True)))
    problems = opened.problems
    if problems and side.is_guessed:
        raise InputError(f"The forward check cannot prove a guess for {side.store.url}. {problems[0].message}")
    if problems:
        raise InputError(
            f"The forward check cannot load {side.store.url}. {problems[0].message} Repair it, or use --verify bytes."
        )
