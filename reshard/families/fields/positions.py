"""Fields of RoPE: its base, its fraction and its scaling, for all layers or for each kind."""

from typing import Any

from reshard.families.family import Config, Field
from reshard.families.fields.layer_kinds import FULL, SLIDING
from reshard.families.fields.plain import checked_value
from reshard.families.rope import ORIGINAL, read_scaling
from reshard.model import Arch

_PARTIAL = "partial_rotary_factor"


def rope(
    theta: float = 10000.0, fraction: float = 1.0, scaling: Config | None = None, whole_head: bool = False
) -> Field:
    """RoPE's base, fraction and scaling. `whole_head` is for a family whose model ignores partial_rotary_factor."""

    def read(config: Config, known: Config) -> Config:
        older = config.get("rope_scaling")
        newer = config.get("rope_parameters")
        if newer is None:
            newer = scaling
        given = older or newer or {}
        scaled = read_scaling(given, known.get("max_positions"), config.get(ORIGINAL))

        def number(field: str, name: str, default: float) -> Any:
            part = config if given.get(name) is None else given
            return checked_value(part, field, [name], default)

        config.get("rope_theta")  # mapped, though the scaling's own outranks it
        values = {"rope_theta": number("rope_theta", "rope_theta", theta), "rope_scaling": scaled}
        absent = 1.0 if config.get(_PARTIAL, fraction) is None else fraction
        part = number("rope_fraction", _PARTIAL, absent)
        if whole_head and scaled.get("rope_type") == "proportional" and part != 1:  # it stills the other frequencies
            scaled[_PARTIAL] = part
        elif whole_head and scaled and part != 1:
            raise ValueError(f"{_PARTIAL} is {part}, on which transformers fails when this family's RoPE is scaled")
        if not whole_head:
            values["rope_fraction"] = part
        return values

    def write(arch: Arch) -> Config:
        plain = {"rope_type": "default"} if scaling else None
        config: dict[str, Any] = {"rope_theta": arch.rope_theta, "rope_scaling": dict(arch.rope_scaling) or plain}
        if fraction != 1 or (arch.rope_fraction != 1 and not whole_head):
            config[_PARTIAL] = arch.rope_fraction
        return config

    return Field(read, write)


def rope_by_kind(full: Config | None, sliding: Config, old: tuple[str, str] = ("", "")) -> Field:
    """rope_parameters for each kind of layer, with these defaults. `old` names the keys of the two bases before that.

    With `full` None, only the sliding layers have RoPE.
    """

    def part(config: Config, kind: str, usual: Config, theta: str) -> Config:
        given = (config.get("rope_parameters") or {}).get(kind) or {}
        scaling = (config.get("rope_scaling") or {}) if kind == FULL else {}
        legacy = {"rope_theta": config[theta]} if config.get(theta) else {}
        merged = {**usual, **legacy}
        for source in (given, scaling):
            merged |= {name: source[name] for name in source}  # key by key, so that each counts as read
        return merged

    def read(config: Config, known: Config) -> Config:
        full_theta_key, sliding_theta_key = old
        whole = part(config, FULL, full or {}, full_theta_key)
        local = part(config, SLIDING, sliding, sliding_theta_key)
        of_sliding = rope().read({"rope_parameters": local}, known)
        if full is None and not whole:
            return of_sliding
        values = dict(rope().read({"rope_parameters": whole}, known))
        if values["rope_scaling"] == {"rope_type": "proportional"}:
            values |= {"rope_scaling": {}, "rope_fraction": 1.0, "sliding.full_fraction": values["rope_fraction"]}
        if full is None or of_sliding["rope_scaling"] or of_sliding["rope_fraction"] != values["rope_fraction"]:
            raise ValueError("rope_parameters differ between the kinds of layer in a way that this family lacks")
        return values | {"sliding.theta": of_sliding["rope_theta"]}

    def write(arch: Arch) -> Config:
        plain: dict[str, Any] = {"rope_type": "default"}
        if arch.rope_fraction != 1:
            plain[_PARTIAL] = arch.rope_fraction
        whole = plain | dict(arch.rope_scaling) | {"rope_theta": arch.rope_theta}
        if fraction := arch.get("sliding.full_fraction"):
            whole |= {"rope_type": "proportional", _PARTIAL: fraction}
        if full is None:
            return {"rope_parameters": {FULL: None, SLIDING: whole}}
        local = plain | {"rope_theta": arch.get("sliding.theta")}
        return {"rope_parameters": {FULL: whole, SLIDING: local}}

    return Field(read, write)
