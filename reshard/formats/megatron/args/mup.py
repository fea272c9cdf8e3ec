"""Constant factors of a model, as the settings of Megatron's maximal update parameterisation (muP).

muP multiplies the embedding, the logits and attention's logits. It has no factor for the residual branches, but needs
none: dividing the whole residual stream by that factor leaves each branch unscaled, and the norms hide the change once
their epsilon follows. With no base width, muP leaves initialisation and learning rates as they are.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from reshard import gap_names
from reshard.blocks.saved_args import SavedArgs
from reshard.checkpoint.checkpoint import Factors
from reshard.errors import InputError
from reshard.gaps import Gap
from reshard.model import Arch, weights

ON = "use_mup"
SETTINGS = (
    "mup_embedding_mult",
    "mup_output_mult",
    "mup_attn_scale_power",
    "mup_base_head_dim",
    "mup_base_hidden_size",
)
# Each field's key in a config. reshard 0.1 and 0.2 saved them among the args too, where Megatron reads none of them.
CONFIG_KEYS = {
    "embedding_scale": gap_names.EMBEDDING_MULTIPLIER,
    "residual_scale": gap_names.RESIDUAL_MULTIPLIER,
    "logit_divisor": gap_names.LOGITS_SCALING,
}
_NONE = {"embedding_scale": 1.0, "residual_scale": 1.0, "logit_divisor": 1.0, "attention_scale": None}
FIELDS = (*_NONE, "norm_eps")  # those of an architecture that muP's settings give
GAP_NAMES = (*CONFIG_KEYS.values(), gap_names.ATTENTION_MULTIPLIER)
_MAX_POWER = 8  # of attention's scale. Runs use 0.5 or 1, and a large one overflows
_OF_THE_STREAM = ("norm", "attn_norm", "mlp_norm")  # the norms that take the residual stream


def of_config(arch: Arch) -> Factors:
    """The factors under which Megatron computes this architecture."""
    for field, key in CONFIG_KEYS.items():
        if arch.get(field) <= 0:
            raise InputError(f"{key} is {arch.get(field)}, and Megatron needs it above zero. Correct config.json.")
    usual_scale = arch.attention.key_dim**-0.5
    attention_scale = arch.attention_scale or usual_scale
    return Factors(
        embedding=arch.embedding_scale / arch.residual_scale,
        logits=1 / arch.logit_divisor,
        attention=attention_scale / usual_scale,
    )


def of_run(arch: Arch, saved: SavedArgs) -> Factors:
    """The factors that Megatron works out from arguments that turn muP on."""
    logits = _setting(saved, "mup_output_mult")
    if logits == 1 and saved.count("mup_base_hidden_size"):
        logits = saved.count("mup_base_hidden_size") / arch.hidden
    scale = saved.number("softmax_scale")
    if not scale:
        channels = saved.count("kv_channels") or arch.hidden // arch.heads
        power = _setting(saved, "mup_attn_scale_power")
        if power > _MAX_POWER:
            raise saved.damaged("mup_attn_scale_power", f"{_MAX_POWER} at most")
        scale = math.sqrt(_setting(saved, "mup_base_head_dim")) / channels**power
    embedding = _setting(saved, "mup_embedding_mult")
    factors = Factors(embedding, logits, attention=scale * arch.attention.key_dim**0.5)
    if 0 in factors:
        raise saved.damaged(ON, "off, since one of its factors is zero")
    return factors


def beyond_config(arch: Arch, args: Mapping[str, Any]) -> Factors:
    """The factors that a run applied, and that its config does not have."""
    saved = SavedArgs(args)
    if not saved.flag(ON):
        return Factors()
    return Factors(*map(_ratio, of_run(arch, saved), of_config(arch)))


def require_same(arch: Arch, args: Mapping[str, Any], whose: str) -> None:
    """Refuse a config whose multipliers are not the run's. One with none has the run's folded into the weights."""
    if not arch.differences(without(arch)):
        return
    ratios = beyond_config(arch, args)
    differing = [f"{name} by {ratio:g} times as much" for name, ratio in ratios._asdict().items() if ratio != 1]
    if differing:
        raise InputError(
            f"The config {whose} disagrees with the muP settings that the checkpoint was saved with: the run "
            f"multiplied the {', and the '.join(differing)}. Give --like a config with the checkpoint's values."
        )


def as_multipliers(arch: Arch, args: Mapping[str, Any]) -> Arch:
    """The architecture with a run's factors as its own multipliers."""
    factors = beyond_config(arch, args)
    if factors == Factors():
        return arch
    scale = of_run(arch, SavedArgs(args)).attention * arch.attention.key_dim**-0.5
    multipliers = {"embedding_scale": factors.embedding, "logit_divisor": 1 / factors.logits, "attention_scale": scale}
    return arch.replace({field: _tidy(value) for field, value in multipliers.items()})


def without(arch: Arch) -> Arch:
    """The architecture with no multipliers."""
    return arch.replace(_NONE)


def norm_epsilon(arch: Arch) -> float:
    """The epsilon under which the norms hide that the residual stream is divided by its multiplier."""
    return arch.norm_eps / arch.residual_scale**2


def args(arch: Arch, beyond: Factors, built: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, Any]:
    """What the `built` arguments need in order to apply the config's multipliers, and the factors `beyond` those.

    The source run's own settings stand wherever they give the same model, since they also set its learning rates.
    """
    wanted = Factors(*(said * more for said, more in zip(of_config(arch), beyond, strict=True)))
    epsilon = {"norm_epsilon": norm_epsilon(arch)}
    if run.get(ON):
        run_settings = {name: run.get(name) for name in (ON, *SETTINGS)}
        run_factors = of_run(arch, SavedArgs({**run_settings, "kv_channels": built["kv_channels"]}))
        if same(run_factors, wanted):
            return run_settings | epsilon
    elif same(wanted, Factors()) and arch.residual_scale == 1:
        return {}
    scale = wanted.attention * arch.attention.key_dim**-0.5
    base_width = None
    if run.get(ON) and wanted.logits != 1:  # with a base width, Megatron takes an output factor of 1 for none given
        base_width = run.get("mup_base_hidden_size")
    return epsilon | {
        ON: True,
        "mup_embedding_mult": wanted.embedding,
        "mup_output_mult": wanted.logits,
        # Megatron's scale is the root of the base over the head's size, to this power.
        "mup_attn_scale_power": 1.0,
        "mup_base_head_dim": _tidy((scale * built["kv_channels"]) ** 2),
        "mup_base_hidden_size": base_width,
    }


def gaps(arch: Arch) -> Iterator[Gap]:
    """The gap of a residual multiplier where other norms share Megatron's one epsilon with those of the stream."""
    if arch.residual_scale == 1:
        return
    leaves = {name.rpartition(".")[2] for name in weights(arch)}
    if any(leaf.endswith("norm") and leaf not in _OF_THE_STREAM for leaf in leaves):
        yield Gap(
            gap_names.RESIDUAL_MULTIPLIER,
            f"residual_multiplier is {arch.residual_scale}, which Megatron can apply only by changing the epsilon of "
            "every norm, and this model has norms inside its blocks too.",
        )


def unapplied(arch: Arch, saved: SavedArgs) -> Iterator[Gap]:
    """The config's multipliers that a run left out."""
    if saved.flag(ON):
        return
    for field, key in CONFIG_KEYS.items():
        if arch.get(field) != 1:
            yield Gap(key, f"{key} is {arch.get(field)}, but the run's settings do not apply it.")
    if _ratio(of_config(arch).attention, 1) != 1 and "softmax_scale" not in saved:
        yield Gap(
            gap_names.ATTENTION_MULTIPLIER,
            f"The attention scale is {arch.attention_scale}, but the run's settings do not apply it.",
        )


def _setting(saved: SavedArgs, name: str) -> float:
    return saved.number(name) if saved.given(name) else 1.0


def _tidy(value: float) -> float:
    """Without the last digits, which only rounding has put there."""
    return float(f"{value:.12g}")


def _ratio(one: float, other: float) -> float:
    """Exactly 1 for numbers that differ only by how they were worked out or typed."""
    return 1.0 if math.isclose(one, other, rel_tol=1e-6) else one / other


def same(one: Factors, other: Factors) -> bool:
    return all(ratio == 1 for ratio in map(_ratio, one, other))
