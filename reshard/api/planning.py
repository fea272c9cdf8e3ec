"""From the user's options to a plan, for both `plan` and `convert`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from reshard.api import optimizer
from reshard.api.options import choice, flag, layout_of
from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.registry import FORMATS
from reshard.formats.target import WriteOptions
from reshard.layout import Layout
from reshard.planner.budget import Budget
from reshard.planner.plan import Plan, make_plan
from reshard.text import parse_size

_MEGATRON_ONLY = ("layer_spec", "experts", "vocab_multiple", "mtp_module")


def target_format(to: str) -> str:
    if not (name := choice("to", to)):
        raise InputError("Name the target's format with --to: hf, megatron, megatron-legacy or nanotron.")
    return name


def writing_of(to: str, options: Mapping[str, Any], budget: Budget) -> WriteOptions:
    if not to.startswith("megatron") and (given := [name for name in _MEGATRON_ONLY if options.get(name)]):
        raise InputError(f"{flag(given[0])} describes a Megatron target, and --to is {to}. Leave it out.")
    return WriteOptions(
        layout_of(options) or Layout(),
        budget.outputs,
        parse_size(options.get("max_shard_size", "5GB"), "--max-shard-size"),
        choice("layer_spec", options.get("layer_spec")) or None,
        choice("experts", options.get("experts")) or None,
        choice("key_scheme", options.get("key_scheme")),
        options.get("vocab_multiple"),
        choice("mtp_module", options.get("mtp_module")).replace("-", "_") or None,
        choice("rope_interleaved", options.get("rope_interleaved")) == "true",
    )


def plan_for(source: Checkpoint, to: str, writing: WriteOptions, options: Mapping[str, Any], budget: Budget) -> Plan:
    source = optimizer.settle(source, to, writing, options)
    return make_plan(source, FORMATS[to], choice("dtype", options.get("dtype")), writing, budget)


def reading_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The source's options that change its values, and that its URL does not show."""
    return {"rope_interleaved": choice("rope_interleaved", options.get("rope_interleaved")) or None}


def deciding_options(to: str, writing: WriteOptions, options: Mapping[str, Any], budget: Budget) -> dict[str, Any]:
    """The options that decide the target's bytes or its units, by their flags' names."""
    chosen = dataclasses.asdict(writing)
    del chosen["object_size"]
    named = {name: choice(name, options.get(name)) for name in ("dtype", "mtp")}
    state = {"optimizer": optimizer.action(to, options), "from_master": bool(options.get("from_master"))}
    sizes = {"memory_per_worker": budget.memory, "equal_parts": budget.equal_parts}
    return {"to": to, **chosen.pop("layout"), **chosen, **named, **state, **sizes}
