"""How a run's optimizer holds its state: offloaded, in narrow types, or with remainders for master weights."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.saved_run import SavedRun
from reshard.containers import unpickle
from reshard.dtypes import FROM_TORCH
from reshard.encodings.remainder import WEIGHT

AWARE = "use_precision_aware_optimizer"
REMAINDERS = "store_param_remainders"  # a field of the optimizer's config, for which Megatron-LM has no flag
_OFFLOAD = "optimizer_cpu_offload"
_FRACTION = "optimizer_offload_fraction"
_RECIPE = "fp8_recipe"
_MASTERS = "main_params_dtype"
_MOMENTS = ("exp_avg_dtype", "exp_avg_sq_dtype")
_DTYPES = ("main_grads_dtype", _MASTERS, *_MOMENTS)
_FLAG_VALUES = {"fp32": "fp32", "bf16": "bf16", "fp16": "fp16", "fp8": "fp8", "uint8": "fp8"}
_SCALED = ("fp16", "fp8")  # types that fused Adam holds with a scale


class StatePrecision(NamedTuple):
    """A run's settings of the precision-aware optimizer."""

    aware: bool | None = None  # None where nothing was saved that says
    offload: bool = False
    fraction: float | None = None  # of the state that is offloaded
    narrow: Mapping[str, str] = {}  # each argument that names another type than fp32, and that type
    recipe: str | None = None  # the FP8 recipe, unless it is the default. It counts even in a run without FP8
    allows_remainders: bool = True

    @property
    def masters_in_fused_adam(self) -> bool:
        """Whether Transformer Engine's optimizer holds the master weights, and not Megatron's own."""
        return bool(self.aware) and not self.offload and (self.recipe is None or _MASTERS in self.narrow)

    @property
    def narrow_masters(self) -> bool:
        """Whether the master weights were rounded to 16 bits, after the model's weights were taken from them."""
        return self.masters_in_fused_adam and _MASTERS in self.narrow

    @property
    def remainders(self) -> bool:
        """Whether the masters of bf16 weights are remainders."""
        return self.masters_in_fused_adam and not self.narrow_masters and self.allows_remainders

    def keeps_remainders(self, dtype: str) -> bool:
        """Whether a job whose model has this type does."""
        return self.remainders and dtype == WEIGHT

    @property
    def lost_scales(self) -> list[str]:
        """The arguments of the moments that are saved without the scales that give them their values."""
        if self.offload or self.masters_in_fused_adam:
            return []
        return [name for name in _MOMENTS if self.narrow.get(name) in _SCALED]

    def args(self) -> dict[str, Any]:
        """Megatron-LM's arguments for such an optimizer."""
        if not self.aware:
            return {AWARE: False}
        args: dict[str, Any] = {AWARE: True, **self.narrow}
        if self.offload:
            args |= {_OFFLOAD: True, _FRACTION: self.fraction}
        if self.recipe:
            args[_RECIPE] = self.recipe
        return args


def precision_of(run: SavedRun) -> StatePrecision:
    """run_config.yaml comes before the args, since only it shows what a script set."""
    settings = {**run.args, **run.section_if_any("optimizer")}
    aware = settings.get(AWARE)
    if aware is not True:
        return StatePrecision(aware=False if aware is False else None)
    dtypes = {name: _flag_value(settings.get(name)) for name in _DTYPES}
    fraction = settings.get(_FRACTION)
    recipe = settings.get(_RECIPE)
    return StatePrecision(
        aware=True,
        offload=settings.get(_OFFLOAD) is True,
        fraction=fraction if type(fraction) in (int, float) else None,
        narrow={name: dtype for name, dtype in dtypes.items() if dtype != "fp32"},
        recipe=_recipe_name(recipe),
        allows_remainders=settings.get(REMAINDERS) is not False and run.args.get(REMAINDERS) is not False,
    )


def _flag_value(dtype: Any) -> str:
    """A type is saved as a flag's value, as torch's own object, or as a reference to that in run_config.yaml."""
    name = unpickle.qualname(dtype) or str(unpickle.fields(dtype).get("_target_", dtype))
    name = name.removeprefix("torch.")
    return _FLAG_VALUES.get(FROM_TORCH.get(name, name), "fp32")


def _recipe_name(recipe: Any) -> str | None:
    """run_config.yaml has a member of an enum as a call with its name."""
    if isinstance(recipe, dict):
        recipe = recipe.get("_args_")
    if isinstance(recipe, list) and recipe:
        recipe = recipe[0]
    return recipe if isinstance(recipe, str) and recipe != "delayed" else None
