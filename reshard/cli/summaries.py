"""Each result as lines for a person."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from reshard.api.results import Cleaning, Conversion, Difference, Estimate, Flags, Inspection, Iterations, Verification
from reshard.formats.registry import FORMATS
from reshard.gaps import accept_flags
from reshard.layout import Layout
from reshard.report import verdicts
from reshard.text import NAMELESS, count_text, duration_text, holdings_text, size_text

MANY = 20
WORST = 10
_ERRORS = (("max_error", "maximum error"), ("relative_error", "relative error"))


def row(label: str, text: object) -> str:
    return f"  {label:<10} {text}"


def conversion(result: Conversion) -> Iterator[str]:
    yield f"Converted {result.family or NAMELESS} to {_target_text(result.format, result.layout)}"
    yield row("target", result.target)
    yield from _loader_row(result)
    kept = f", {size_text(result.resumed_bytes)} kept from an earlier run" if result.resumed_bytes else ""
    yield row("moved", f"{size_text(result.read_bytes)} read, {size_text(result.write_bytes)} written{kept}")
    yield row("took", f"{duration_text(result.seconds)}, {result.executor} executor, {result.workers} workers")
    if result.quantisation:
        yield _quantisation_row(result.quantisation)
    yield from _change_rows(result)
    yield from proof_rows(result.verify.get("bytes"), result.verify.get("forward"))


def _quantisation_row(lost: Mapping[str, Any]) -> str:
    text = f"{lost['tensors']:,} tensors, relative error {lost['relative_error'] or 0}"
    if lost["worst"]:
        worst = lost["worst"][0]
        text += f"; at most {worst['relative_error']}, in {worst['tensor']}"
    return row("quantised", text)


def iterations(result: Iterations) -> Iterator[str]:
    yield f"{len(result.iterations)} iterations of {result.source}"
    for step in result.iterations:
        size = f"{size_text(step['write_bytes'])} to write" if "write_bytes" in step else ""
        detail = step.get("error") or step.get("reason") or step.get("target") or size
        yield row(str(step["iteration"]), f"{step['status']}: {detail}")


def estimate(result: Estimate) -> Iterator[str]:
    target = _target_text(result.format, result.layout)
    yield f"{result.family or NAMELESS}, {count_text(result.parameters)} parameters, to {target}"
    yield from _loader_row(result)
    times = result.read_bytes / result.source_bytes
    yield row("read", f"{size_text(result.read_bytes)}, {times:.2f} times the weights")
    yield row("write", f"{size_text(result.write_bytes)} in {result.files:,} files")
    yield row("requests", f"{result.requests:,}, in {result.units:,} units")
    yield row("memory", f"{result.peak_worker_bytes >> 20} MiB a worker at most")
    if result.projection:
        yield _projection_row(result.projection)
    if read_back := result.checks.get("bytes"):
        alone = f", about {duration_text(read_back['seconds'])} by itself (projected)" if result.projection else ""
        yield row("read-back", f"{size_text(read_back['read_bytes'])}, on the same workers{alone}")
    if forward := result.checks.get("forward"):
        yield _forward_cost_row(forward)
    if state := result.optimizer:
        fate = "kept" if state["kept"] else "dropped"
        yield row("optimizer", f"{state['name']}, {state['kind']}, {size_text(state['bytes'])}: {fate}")
    yield from _change_rows(result)
    if result.ranks:
        yield from _rank_table(result.ranks)


def _projection_row(projection: Mapping[str, Any]) -> str:
    cluster = f"{projection['nodes']} nodes of {projection['cpus']} CPUs and {projection['gbit']:g} Gbit/s"
    time = f"{duration_text(projection['least_seconds'])} to {duration_text(projection['most_seconds'])}"
    limit = projection["limit"]
    if projection["worst_limit"] != limit:
        limit += f", or at worst by {projection['worst_limit']}"
    return row("time", f"{time} on {cluster}, bound by {limit} (projected)")


def _forward_cost_row(cost: Mapping[str, Any]) -> str:
    ranks = f"{cost['ranks']} ranks of up to {size_text(cost['rank_bytes'])}, at {cost['layout']}"
    time = f"about {duration_text(cost['seconds'])} on CPUs, bound by {cost['limit']} (projected)"
    return row("forward", f"reads {size_text(cost['read_bytes'])} on {ranks}: {time}")


def _rank_table(stages: list[dict[str, Any]]) -> Iterator[str]:
    yield ""
    yield "  stage  ranks  experts a rank  parameters a rank  weights a rank  Adam a rank  holds"
    for stage in stages:
        sizes = f"{stage['ranks']:>5}  {stage['experts_per_rank']:>14}  {count_text(stage['parameters_per_rank']):>17}"
        memory = f"{size_text(stage['weight_bytes_per_rank']):>14}  {size_text(stage['adam_bytes_per_rank']):>11}"
        yield f"  {stage['pp']:>5}  {sizes}  {memory}  {holdings_text(stage)}"
    yield "  Adam's state is divided among these ranks. More data parallel ranks divide it further."


def inspection(result: Inspection) -> Iterator[str]:
    yield result.path
    details = "".join(f", {name.replace('_', ' ')} {value}" for name, value in result.details.items())
    yield row("format", _target_text(result.format, result.layout) + details)
    counts = {"layers": result.layers, "MTP": result.mtp_layers, "experts": result.experts, "tokens": result.vocab_size}
    sizes = (f"{count} {name}" for name, count in counts.items() if count)
    no_family = "none" if result.complete else "not recorded"
    yield row("family", ", ".join([result.family or no_family, *sizes]))
    parameters = f"{count_text(result.parameters)} parameters, " if result.parameters else ""
    yield row("size", parameters + size_text(result.bytes))
    yield row("dtypes", ", ".join(f"{dtype} ({count} tensors)" for dtype, count in result.dtypes.items()))
    if result.iteration:
        yield row("iteration", result.iteration)
    if state := result.optimizer:
        yield row("optimizer", f"{state['name']}, {state['kind']}, {size_text(state['bytes'])}")
    yield from (row("also", f"{rule} ({count})") for rule, count in result.dropped.items())
    yield from _difference_rows(result.differences)
    yield row("complete", "yes: the headers cover every tensor once" if result.complete else "unknown without --like")


def verification(result: Verification) -> Iterator[str]:
    if not result.alone:
        yield "The checkpoints match" if result.ok else "The checkpoints DIFFER"
        yield from proof_rows(result.bytes, result.forward)
        return
    yield "The checkpoint has passed" if result.ok else "The checkpoint is DAMAGED"
    yield row("scanned", f"{result.bytes['tensors']:,} tensors, {size_text(result.bytes['read_bytes'])}")
    yield row("against", verdicts.record_text(result.record))
    findings = sorted(result.findings, key=lambda finding: finding["accepted"])
    yield from _first_rows([row("accepted" if one["accepted"] else "FAILED", one["message"]) for one in findings])
    yield from _first_rows([row("equal", ", ".join(group)) for group in result.equal_experts])


def _first_rows(rows: list[str], most: int = MANY) -> Iterator[str]:
    yield from rows[:most]
    if len(rows) > most:
        yield f"  ... and {len(rows) - most} more; --json lists them all"


def difference(result: Difference) -> Iterator[str]:
    missing = len(result.only_in_a) + len(result.only_in_b)
    yield f"{len(result.different)} of {result.tensors} tensors differ, and {missing} are in only one checkpoint"
    if len(result.different) + missing > WORST:
        yield "By layer:"
        yield from _first_rows(list(_by_layer(result.summary["by_layer"])))
        yield "By module:"
        yield from _first_rows([_group_line(group["module"], [group]) for group in result.summary["by_module"]])
    for heading, lines in (
        ("Only in A:", result.only_in_a),
        ("Only in B:", result.only_in_b),
        ("Worst first:", [_tensor_line(one) for one in sorted(result.different, key=_badness, reverse=True)]),
    ):
        if lines:
            yield heading
            yield from _first_rows([f"  {line}" for line in lines], WORST)


def _by_layer(layers: list[dict[str, Any]]) -> Iterator[str]:
    """A line for each run of neighbouring layers with the same counts."""
    runs: list[list[dict[str, Any]]] = []
    for layer in layers:
        if runs and _continues(runs[-1][-1], layer):
            runs[-1].append(layer)
        else:
            runs.append([layer])
    for run in runs:
        name = run[0]["layer"]
        if len(run) > 1:
            name = f"{name}-{run[-1]['layer']}"
        yield _group_line(name, run)


def _continues(last: Mapping[str, Any], following: Mapping[str, Any]) -> bool:
    if last["layer"] is None or following["layer"] != last["layer"] + 1:
        return False
    return all(last[count] == following[count] for count in ("different", "tensors"))


def _group_line(name: object, alike: list[dict[str, Any]]) -> str:
    label = "others" if name is None else str(name)
    line = f"  {label:<24} {alike[0]['different']} of {alike[0]['tensors']} differ"
    if len(alike) > 1:
        line += " in each"
    errors = [group["max_error"] for group in alike]
    if None not in errors:
        line += f", maximum error {max(errors):.3g}"
    return line


def _badness(tensor: Mapping[str, Any]) -> float:
    """The relative error. A difference that has none, such as another shape or NaN, is worse than any."""
    error: float | None = tensor.get("relative_error")
    return math.inf if error is None else error


def _tensor_line(tensor: Mapping[str, Any]) -> str:
    errors = [f"{label} {_error_text(tensor[key])}" for key, label in _ERRORS if key in tensor]
    return ", ".join([tensor["message"], *errors])


def _error_text(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.3g}"


def _target_text(format: str, layout: Mapping[str, Any] | None) -> str:
    if layout and FORMATS[format].parallel:
        return f"{format}, {Layout(**layout)}"
    return format


def _loader_row(result: Conversion | Estimate) -> Iterator[str]:
    if result.loader:
        built = f", as a {result.model_class} model" if result.model_class else ""
        yield row("loader", f"{result.loader}{built}. For another tool, give --loader")


def _change_rows(result: Conversion | Estimate) -> Iterator[str]:
    """All in which the target is not simply the source."""
    yield from (row("filled", part) for part in result.filled)
    yield from (row("folded", factor) for factor in result.folded)
    yield from (row("dropped", f"{rule} ({count})") for rule, count in result.dropped.items())
    yield from _difference_rows(result.differences)


def _difference_rows(differences: list[dict[str, Any]]) -> Iterator[str]:
    for one in differences:
        if one["accepted"]:
            yield row("accepted", f"{one['name']}: {one['message']}")
        else:
            yield row("refused", f"without {accept_flags([one['name']])}: {one['message']}")


def proof_rows(bytes: Mapping[str, Any] | None, forward: Mapping[str, Any] | None) -> Iterator[str]:
    """The verdict of each level by itself, since each proves something else."""
    if bytes is None:
        yield row("bytes", "not checked")
    elif bytes["ok"]:
        cast = f", {bytes['converted']} after a change of type" if bytes.get("converted") else ""
        yield row("bytes", f"passed: the digests of {bytes['tensors']} tensors match{cast}")
    else:
        yield row("bytes", f"FAILED: {bytes['first_mismatch']['message']} ({bytes['mismatches']} in all)")
    if forward is None:
        yield row("forward", "not run")
        return
    if forward["ok"]:
        yield row("forward", f"passed{verdicts.left_out_text(forward)}")
    else:
        yield row("forward", f"FAILED: {forward['first_mismatch']['message']}")
    yield from (row("", line) for line in forward["summary"])


def flags(result: Flags) -> list[str]:
    return [result.command]


def cleaning(result: Cleaning) -> list[str]:
    return [f"Removed {result.removed_files} files and {result.aborted_uploads} open uploads"]


_BY_TYPE: dict[type, Callable[[Any], Iterable[str]]] = {
    Conversion: conversion,
    Iterations: iterations,
    Estimate: estimate,
    Inspection: inspection,
    Verification: verification,
    Difference: difference,
    Flags: flags,
    Cleaning: cleaning,
}


def summary(result: Any) -> Iterable[str]:
    """The summary of any command's result. That of `eval` comes with its own."""
    if summarise := _BY_TYPE.get(type(result)):
        return summarise(result)
    return list(result.summary)
