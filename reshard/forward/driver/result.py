"""A forward check's verdict, as plain data and as lines for the terminal."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.errors import some
from reshard.forward.driver.tolerance import Measure
from reshard.forward.records import Finding, Flag, Outline, Prompt
from reshard.forward.request import MEGATRON
from reshard.layout import Layout

MOST_LISTED = 200
_ODDITIES = {"not finite": "NaN or infinity", "zero": "All zero", "large": "Implausibly large"}


class RunInfo(NamedTuple):
    format: str
    spec: str
    layout: Layout
    asked: Layout
    ranks: int
    teams: int = 1

    def __str__(self) -> str:
        if self.format not in MEGATRON:
            return self.spec
        smaller = f", as {self.asked} is too large for this hardware" if self.layout != self.asked else ""
        teams = f"{self.teams} teams of " * (self.teams > 1)
        return (
            f"megatron-core ({self.spec}) on {teams}{self.ranks} rank{'s' * (self.ranks > 1)} at {self.layout}{smaller}"
        )

    def as_dict(self) -> dict[str, Any]:
        return self._asdict() | {"layout": str(self.layout), "asked": str(self.asked)}


@dataclass
class Result:
    device: str
    backend: str
    dtype: str
    prompt: Prompt
    outline: Outline = field(default=Outline(0, 0, 0, 0, 0, ()))
    ran: dict[str, RunInfo] = field(default_factory=dict)
    problems: list[Finding] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)
    flags: dict[tuple[str, Flag], None] = field(default_factory=dict)
    unexercised: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # the accepted differences that the comparison does not hold
    whole: dict[str, Any] | None = None
    whole_skipped: str = "it was not asked for"
    peak_rank_bytes: int = 0
    seconds: float = 0
    warnings: list[str] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        mismatches = self._mismatches()
        result = {
            "ok": not mismatches,
            "first_mismatch": mismatches[0]._asdict() if mismatches else None,
            "mismatches": [finding._asdict() for finding in mismatches[:MOST_LISTED]],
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
                "image_patches": self.outline.image_patches,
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
        return dict(_finite(result))

    @property
    def _output(self) -> str:
        return "score" if self.outline.labels else "logit" if self.outline.layers else "hidden state"

    def _mismatches(self) -> list[Finding]:
        found = list(dict.fromkeys(self.problems))
        differing = [measure.finding(self.outline.layers) for measure in self.measures if not measure.ok]
        # The whole-model load has no layer to blame, so what the layers showed comes before it.
        found = [p for p in found if p.layer is not None] + differing + [p for p in found if p.layer is None]
        for role, flag in self.flags:
            if flag.kind == "not finite":
                message = f"{flag.tensor!r} in the {role} holds NaN or infinity."
                found.append(Finding(flag.layer, "weights", flag.expert, message))
        if self.whole and not (error := self.whole["all"]["relative_error"]) <= self.whole["tolerance"]:
            allowed = self.whole["tolerance"]
            message = f"The {self._output}s have a relative error of {error:.2g}, against {allowed:.2g} allowed."
            found.append(Finding(None, "logits", None, message))
        if self.whole and (last := self.whole["last_token"]) and not last["relative_error"] <= self.whole["tolerance"]:
            found.append(
                Finding(None, "score", None, f"The last token's scores differ by up to {last['max_error']:.2g}.")
            )
        return found

    def _row(self, measure: Measure) -> dict[str, Any]:
        numbers = {"error": measure.error, "noise": measure.noise, "tolerance": measure.tolerance}
        return {"layer": measure.layer(self.outline.layers), "module": measure.name, **numbers, "ok": measure.ok}

    def _grid(self) -> dict[str, Any] | None:
        """A row for each MoE layer, and a column for each expert."""
        layers = self.outline.moe_layers
        count = self.outline.experts
        cells = {
            (measure.step, measure.expert): measure
            for measure in self.measures
            if measure.expert is not None and measure.step in layers
        }
        if not cells:
            return None
        grid: dict[str, Any] = {"layers": list(layers), "total": len(layers) * count, "exercised": len(cells)}
        for name in ("error", "tolerance", "ok"):
            grid[name] = [[getattr(cells.get((i, e)), name, None) for e in range(count)] for i in layers]
        return grid

    def _summary(self, mismatches: list[Finding]) -> list[str]:
        lines = []
        if self.left_out:
            lines.append(f"Left out of the comparison: {', '.join(self.left_out)}. The verdict holds for the rest")
        lines += [f"{role.capitalize()}: {ran}" for role, ran in self.ran.items()]
        prompt = self.prompt
        inputs = [f"{len(prompt.ids)} tokens, {prompt.origin}"] if prompt.ids else []
        if patches := self.outline.image_patches:
            inputs.append(f"a seeded random image of {patches} patches")
        lines.append(f"Ran on {self.device} with {self.backend}, in {self.dtype}: {'; '.join(inputs) or prompt.origin}")
        if self.measures:
            worst = max(self.measures, key=lambda measure: measure.error / measure.tolerance)
            grid = self._grid()
            experts = f", {grid['exercised']} of {grid['total']} experts exercised" if grid else ""
            counts = {
                "vision layers": self.outline.vision_layers,
                "layers": self.outline.layers,
                "MTP": self.outline.mtp_layers,
            }
            depth = " and ".join(f"{count} {kind}" for kind, count in counts.items() if count)
            lines.append(
                f"Layer by layer: {depth}{experts}; worst relative error {worst.error:.2g} "
                f"(tolerance {worst.tolerance:.2g})"
            )
        if self.unexercised:
            lines.append(f"Never exercised: {'; '.join(dict.fromkeys(self.unexercised))}")
        for part, label in (("all", "Whole model"), ("answer", "Answer tokens")):
            if self.whole and (figures := self.whole[part]):
                line = f"{label}: {self._output} error mean {figures['mean_error']:.2g}, max {figures['max_error']:.2g}"
                if self._output == "logit":
                    line += f"; KL {figures['kl']:.2g}; top-1 agreement {figures['top1']:.1%}"
                lines.append(line)
        if self.whole and (last := self.whole["last_token"]):
            lines.append(f"Last token: {self.outline.labels} scores, max error {last['max_error']:.2g}")
        if not self.whole:
            lines.append(f"Whole model: not run, as {self.whole_skipped}")
        elif self.whole["rerouted"]:
            lines.append(f"Near ties: {self.whole['rerouted']} token-layer pairs followed the reference's experts")
        for kind, label in _ODDITIES.items():
            for role in self.ran:
                if names := dict.fromkeys(f.tensor for side, f in self.flags if (side, f.kind) == (role, kind)):
                    lines.append(f"{label} in the {role}: {some(names)}")
        lines += self.warnings
        if len(mismatches) > 1:
            lines.append(f"{len(mismatches)} differences in all")
        return lines


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
