"""A forward check's verdict, as plain data and as lines for the terminal."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.errors import some
from reshard.forward.driver.tolerance import Measure
from reshard.forward.records import NO_LANGUAGE_MODEL, Mismatch, ModelShape, OddTensor, Prompt
from reshard.forward.request import MEGATRON
from reshard.layout import Layout

MOST_LISTED = 200
_ODDITIES = {"not finite": "NaN or infinity", "zero": "All zero", "large": "Implausibly large"}


class RunInfo(NamedTuple):
    """How one side ran."""

    format: str
    spec: str
    layout: Layout
    asked: Layout
    ranks: int
    teams: int = 1

    def __str__(self) -> str:
        if self.format not in MEGATRON:
            return self.spec
        ranks = "1 rank" if self.ranks == 1 else f"{self.ranks} ranks"
        if self.teams > 1:
            ranks = f"{self.teams} teams of {ranks}"
        text = f"megatron-core ({self.spec}) on {ranks} at {self.layout}"
        if self.layout != self.asked:
            text += f", as {self.asked} is too large for this hardware"
        return text

    def as_dict(self) -> dict[str, Any]:
        return self._asdict() | {"layout": str(self.layout), "asked": str(self.asked)}


@dataclass
class CheckResult:
    """All that the passes of a check have shown."""

    device: str
    backend: str
    dtype: str
    prompt: Prompt
    shape: ModelShape = NO_LANGUAGE_MODEL
    ran: dict[str, RunInfo] = field(default_factory=dict)
    problems: list[Mismatch] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)
    flags: dict[tuple[str, OddTensor], None] = field(default_factory=dict)  # an ordered set, each with its side's role
    unexercised: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # the accepted differences that the comparison does not hold
    whole: dict[str, Any] | None = None
    peak_rank_bytes: int = 0
    seconds: float = 0
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        mismatches = self._mismatches()
        result = {
            "ok": not mismatches,
            "first_mismatch": mismatches[0]._asdict() if mismatches else None,
            "mismatches": [mismatch._asdict() for mismatch in mismatches[:MOST_LISTED]],
            "mismatch_count": len(mismatches),
            "world_size": max((ran.ranks for ran in self.ran.values() if ran.format in MEGATRON), default=0),
            "device": self.device.lower(),
            "backend": self.backend.lower(),
            "dtype": self.dtype,
            "versions": self.versions,
            **{role: ran.as_dict() for role, ran in self.ran.items()},
            "prompt": {
                "origin": self.prompt.origin,
                "tokens": len(self.prompt.ids),
                "answer_start": self.prompt.answer,
                "image_patches": self.shape.image_patches,
            },
            "modules": [self._row(measure) for measure in self.measures if measure.expert is None],
            "experts": self._grid(),
            "whole_model": self.whole,
            "flags": [{"side": role, **flag._asdict()} for role, flag in list(self.flags)[:MOST_LISTED]],
            "unexercised": list(dict.fromkeys(self.unexercised)),
            "left_out": self.left_out,
            "peak_rank_bytes": self.peak_rank_bytes,
            "seconds": self.seconds,
            "summary": self._summary(mismatches),
        }
        return dict(finite(result))

    @property
    def _output(self) -> str:
        """What the whole model gives."""
        if self.shape.labels:
            return "score"
        return "logit" if self.shape.layers else "hidden state"

    def _mismatches(self) -> list[Mismatch]:
        """Every reason to fail, the likeliest cause first."""
        problems = dict.fromkeys(self.problems)
        mismatches = [problem for problem in problems if problem.layer is not None]
        mismatches += [measure.mismatch(self.shape.layers) for measure in self.measures if not measure.ok]
        # What has no layer to blame comes after what the layers showed.
        mismatches += [problem for problem in problems if problem.layer is None]
        for role, flag in self.flags:
            if flag.kind == "not finite":
                message = f"{flag.tensor!r} in the {role} holds NaN or infinity."
                mismatches.append(Mismatch(flag.layer, "weights", flag.expert, message))
        if self.whole:
            mismatches += self._whole_mismatches(self.whole)
        return mismatches

    def _whole_mismatches(self, whole: dict[str, Any]) -> list[Mismatch]:
        """Each test is written as "not within", so that NaN fails it."""
        mismatches = []
        allowed = whole["tolerance"]
        error = whole["all"]["relative_error"]
        if not error <= allowed:
            message = f"The {self._output}s have a relative error of {error:.2g}, against {allowed:.2g} allowed."
            mismatches.append(Mismatch(None, "logits", None, message))
        last_token = whole["last_token"]
        if last_token and not last_token["relative_error"] <= allowed:
            message = f"The last token's scores differ by up to {last_token['max_error']:.2g}."
            mismatches.append(Mismatch(None, "score", None, message))
        return mismatches

    def _row(self, measure: Measure) -> dict[str, Any]:
        return {
            "layer": measure.layer(self.shape.layers),
            "module": measure.name,
            "error": measure.error,
            "noise": measure.noise,
            "tolerance": measure.tolerance,
            "ok": measure.ok,
        }

    def _grid(self) -> dict[str, Any] | None:
        """The experts' measures, with a row for each MoE layer and a column for each expert."""
        layers = self.shape.moe_layers
        count = self.shape.experts
        cells = {
            (measure.step, measure.expert): measure
            for measure in self.measures
            if measure.expert is not None and measure.step in layers
        }
        if not cells:
            return None
        grid: dict[str, Any] = {"layers": list(layers), "total": len(layers) * count, "exercised": len(cells)}
        for name in ("error", "tolerance", "ok"):
            grid[name] = []
            for layer in layers:
                row = [cells.get((layer, expert)) for expert in range(count)]
                grid[name].append([None if measure is None else getattr(measure, name) for measure in row])
        return grid

    def _summary(self, mismatches: list[Mismatch]) -> list[str]:
        lines = []
        if self.left_out:
            lines.append(f"Left out of the comparison: {', '.join(self.left_out)}. The verdict holds for the rest")
        lines += [f"{role.capitalize()}: {ran}" for role, ran in self.ran.items()]
        lines.append(f"Ran on {self.device} with {self.backend}, in {self.dtype}: {self._inputs()}")
        if self.measures:
            lines.append(self._layers_line())
        if self.unexercised:
            lines.append(f"Never exercised: {'; '.join(dict.fromkeys(self.unexercised))}")
        if self.whole:
            lines += self._whole_lines(self.whole)
        else:
            lines.append("Whole model: no figures, as the checkpoints did not load as the same model")
        lines += self._oddity_lines()
        lines += self.warnings
        if len(mismatches) > 1:
            lines.append(f"{len(mismatches)} differences in all")
        return lines

    def _inputs(self) -> str:
        inputs = []
        if self.prompt.ids:
            inputs.append(f"{len(self.prompt.ids)} tokens, {self.prompt.origin}")
        if self.shape.image_patches:
            inputs.append(f"a seeded random image of {self.shape.image_patches} patches")
        return "; ".join(inputs) or self.prompt.origin

    def _layers_line(self) -> str:
        counts = {"vision layers": self.shape.vision_layers, "layers": self.shape.layers, "MTP": self.shape.mtp_layers}
        covered = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
        if grid := self._grid():
            covered += f", {grid['exercised']} of {grid['total']} experts exercised"
        worst = max(self.measures, key=lambda measure: measure.error / measure.tolerance)
        return f"Layer by layer: {covered}; worst relative error {worst.error:.2g} (tolerance {worst.tolerance:.2g})"

    def _whole_lines(self, whole: dict[str, Any]) -> list[str]:
        lines = []
        for part, label in (("all", "Whole model"), ("answer", "Answer tokens")):
            if figures := whole[part]:
                line = f"{label}: {self._output} error mean {figures['mean_error']:.2g}, max {figures['max_error']:.2g}"
                if self._output == "logit":
                    line += f"; KL {figures['kl']:.2g}; top-1 agreement {figures['top1']:.1%}"
                lines.append(line)
        if last_token := whole["last_token"]:
            lines.append(f"Last token: {self.shape.labels} scores, max error {last_token['max_error']:.2g}")
        if whole["rerouted"]:
            lines.append(f"Near ties: {whole['rerouted']} token-layer pairs followed the reference's experts")
        return lines

    def _oddity_lines(self) -> list[str]:
        lines = []
        for kind, label in _ODDITIES.items():
            for role in self.ran:
                tensors = [flag.tensor for side, flag in self.flags if side == role and flag.kind == kind]
                if tensors:
                    lines.append(f"{label} in the {role}: {some(dict.fromkeys(tensors))}")
        return lines


def finite(value: Any) -> Any:
    """The value with None for each NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
