"""The keys of a RoPE scaling, as transformers reads them."""

from collections.abc import Mapping
from typing import Any

ORIGINAL = "original_max_position_embeddings"
HEEDED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "proportional": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL),
    "yarn": ("factor", "attention_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate", ORIGINAL),
    "longrope": ("factor", "attention_factor", "short_factor", "long_factor", ORIGINAL),
}
KNOWN: set[str] = set().union(*HEEDED.values())
_NUMBERS = KNOWN - {"truncate", "short_factor", "long_factor"}


def read_scaling(given: Mapping[str, Any], positions: int | None, original: Any = None) -> dict[str, Any]:
    """`rope_type` and the keys that it heeds; empty when plain. `original` outranks the scaling's own length."""
    kind = given.get("rope_type")
    older = given.get("type")
    kind = kind or older or "default"
    if not isinstance(kind, str):
        raise ValueError("rope_type is not text")
    settings = {name: given[name] for name in given if name in KNOWN}
    if original is not None:
        settings[ORIGINAL] = original
    for name in _NUMBERS & settings.keys():
        value = settings[name]
        if value is not None and not (type(value) in (int, float) and 0 <= value < 1e30):
            raise ValueError(f"RoPE's {name} is {str(value)[:40]!r}")
    if kind in ("default", "mrope"):  # for text, M-RoPE's rotation is the plain one
        return {}
    if "truncate" in settings:
        settings["truncate"] = bool(settings["truncate"])
    heeded = HEEDED.get(kind, tuple(KNOWN))
    # A beta of zero stands for the default, as null does.
    unset = {name for name, value in settings.items() if value is None or (name.startswith("beta") and not value)}
    scaling = {name: value for name, value in settings.items() if name in heeded and name not in unset}
    if ORIGINAL in HEEDED.get(kind, ()) and positions:
        scaling.setdefault(ORIGINAL, positions)
        if kind == "yarn":
            scaling.setdefault("factor", positions / scaling[ORIGINAL])
    return scaling | {"rope_type": kind}


def depends_on_context(scaling: Mapping[str, Any]) -> bool:
    """Whether a scaling that was read still takes a value from max_position_embeddings."""
    kind = scaling.get("rope_type")
    return kind == "dynamic" or (kind == "longrope" and not scaling.keys() & {"factor", "attention_factor"})
