"""Which optimizers a Megatron run had, by its settings, and the arguments that give another job the same."""

import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.optimizer import ADAM, LION, MUON, Algorithm
from reshard.checkpoint.saved_run import SavedRun
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.precision import precision_of
from reshard.layout import Layout

OPTIMIZER = "optimizer"
DISTRIBUTED = "use_distributed_optimizer"
_TP_MODE = "muon_tp_mode"
ONLY_MTP = "freeze_base_model_for_mtp"
_SCALAR = "muon_scalar_optimizer"
_USUAL = "adam"
_LAYER_WISE = "dist_"  # before the optimizer's name, in older scripts
_SCALARS = {"adam": ADAM, "lion": LION}


class _MatrixOptimizer(NamedTuple):
    """A value of --optimizer that takes the matrices, and leaves the other weights to a second optimizer."""

    algorithm: Algorithm
    defaults: Mapping[str, Any]  # Megatron-LM's, of the arguments that decide its step and that no group holds


_ROWS = {
    "muon": _MatrixOptimizer(
        MUON,
        {
            _SCALAR: _USUAL,
            _TP_MODE: "duplicated",
            "moe_router_skip_muon": False,
            "muon_coefficient_type": "quintic",
            "muon_extra_scale_factor": 1.0,
            "muon_fp32_matmul_prec": "medium",
            "muon_nesterov": False,
            "muon_num_ns_steps": 5,
            "muon_scale_mode": "spectral",
            "muon_split_mla_qkv": False,
            "muon_split_qkv": True,
            "muon_split_qkv_per_head": False,
        },
    ),
    "lion": _MatrixOptimizer(LION, {}),
}
_TURNED_OFF_BY = {"muon_split_qkv": "muon_no_split_qkv"}


class Algorithms(NamedTuple):
    """The optimizers of a job. Adam alone has no other for the `matrices`."""

    matrices: Algorithm | None
    rest: Algorithm
    distributed: bool  # whether the rest have the distributed optimizer. The matrices then have the layer-wise one

    @property
    def every(self) -> list[Algorithm]:
        return [self.matrices, self.rest] if self.matrices else [self.rest]

    @property
    def title(self) -> str:
        return " with ".join(algorithm.name for algorithm in self.every)


def algorithms_of(settings: Mapping[str, Any]) -> Algorithms:
    """The optimizers of the job that resumes from a target. Adam alone is always distributed there."""
    if OPTIMIZER not in settings:
        return Algorithms(None, ADAM, distributed=True)
    rest = _SCALARS[settings.get(_SCALAR, _USUAL)]
    return Algorithms(_ROWS[settings[OPTIMIZER]].algorithm, rest, settings[DISTRIBUTED])


def saved_name(run: SavedRun) -> str:
    """The run's value of --optimizer. Saves that name none are Adam's."""
    name = _saved(run).get(OPTIMIZER)
    if name is None:
        return _USUAL
    is_printable = isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,39}", name)
    return name if is_printable else "unknown"


def title_of(run: SavedRun) -> str:
    """What messages call the run's optimizer, whether or not its state can be read."""
    try:
        return algorithms_of(_choosing(run)).title
    except InputError:
        return saved_name(run)


def settings_of(run: SavedRun) -> dict[str, Any]:
    """The arguments that choose the run's optimizers and the weights that they train. A usual run of Adam has none."""
    settings = _choosing(run)
    if settings and precision_of(run).aware:
        title = algorithms_of(settings).title
        raise InputError(f"It is of {title}, and reshard reads precision-aware or offloaded state for Adam alone.")
    if settings and _saved(run).get("moe_single_grouped_weight"):
        raise InputError("Its experts were held as one weight, which went to the second of its two optimizers.")
    if settings.get(OPTIMIZER) == "lion" and settings[DISTRIBUTED]:
        raise InputError("Megatron resumes no distributed run of Lion: it drops a moment of the Adam beside it.")
    if _saved(run).get(ONLY_MTP) is True:
        settings[ONLY_MTP] = True
    return settings


def known_settings(run: SavedRun) -> dict[str, Any]:
    """As much of `settings_of` as can be told, for a run whose state may not be readable."""
    try:
        return settings_of(run)
    except InputError:
        name = saved_name(run)
        return {} if name == _USUAL else {OPTIMIZER: name}


def layout_notes(settings: Mapping[str, Any], layout: Layout) -> list[str]:
    if settings.get(_TP_MODE) != "blockwise":
        return []
    return [f"With --muon-tp-mode blockwise, Muon's step depends on TP and ETP. At {layout} it may not be the run's."]


def as_flags(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the settings that Megatron-LM must be told, under the names of its flags."""
    row = _ROWS.get(settings.get(OPTIMIZER, _USUAL))
    defaults = row.defaults if row else {}
    flags = {name: value for name, value in settings.items() if value != defaults.get(name)}
    for name in _TURNED_OFF_BY.keys() & flags.keys():
        flags[_TURNED_OFF_BY[name]] = True
    return flags


def _saved(run: SavedRun) -> dict[str, Any]:
    """run_config.yaml comes before the args, since only it shows what a script set."""
    return {**run.args, **run.run_config_args, **run.section_if_any(OPTIMIZER)}


def _choosing(run: SavedRun) -> dict[str, Any]:
    """The arguments that choose the run's optimizers and decide their step. Adam alone has none."""
    saved = _saved(run)
    spelt = saved_name(run)
    name = spelt.removeprefix(_LAYER_WISE)
    if name == _USUAL:
        return {}
    if name not in _ROWS:
        known = ", ".join((_USUAL, *_ROWS))
        raise InputError(f"The run's optimizer is {spelt}, and reshard reads the state of these: {known}.")
    switches = (saved.get(DISTRIBUTED), saved.get("use_layer_wise_distributed_optimizer"))
    is_distributed = spelt.startswith(_LAYER_WISE) or True in switches
    settings = {OPTIMIZER: name, DISTRIBUTED: is_distributed}
    for argument, default in _ROWS[name].defaults.items():
        if saved.get(argument) is not None:
            settings[argument] = _like(argument, saved[argument], default)
    if settings.get(_SCALAR, _USUAL) not in _SCALARS:
        raise InputError(f"The run's {_SCALAR} is {settings[_SCALAR]}, whose state reshard does not read.")
    return settings


def _like(argument: str, value: Any, default: Any) -> Any:
    """The saved value, if it is of the kind that the argument takes."""
    if type(default) is float and type(value) is int and abs(value) < 2**53:
        return float(value)
    if type(value) is not type(default):
        raise InputError(f"The run's {argument} is {reprlib.repr(value)}, which Megatron does not take.")
    return value
