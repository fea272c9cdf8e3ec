"""Each result as lines for a person."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from reshard.cli.output import row
from reshard.gaps import accept_flags
from reshard.layout import Layout
from reshard.report import verdicts
from reshard.text import NAMELESS, count_text, duration_text, holdings_text, size_text

if TYPE_CHECKING:
    from reshard.api.results import Conversion, Difference, Estimate, Inspection, Iterations, Verification

MAX_LINES = 200
MANY = 20
_ERRORS = (("max_error", "maximum error"), ("relative_error", "relative error"))


def conversion(result: "Conversion") -> Iterator[str]:
    yield f"Converted {result.family or NAMELESS} to {_target_text(result.format, result.layout)}"
    yield row("target", result.target)
    yield from _loader_row(result)
    kept = f", {size_text(result.resumed_bytes)} kept from an earlier run" if result.resumed_bytes else ""
    yield row("moved", f"{size_text(result.read_bytes)} read, {size_text(result.write_bytes)} written{kept}")
    yield row("took", f"{duration_text(result.seconds)}, {result.executor} executor, {result.workers} workers")
    if lost := result.quantisation:
        worst = "".join(f"; at most {row['relative_error']}, in {row['tensor']}" for row in lost["worst"][:1])
        yield row("quantised", f"{lost['tensors']:,} tensors, relative error {lost['relative_error'] or 0}{worst}")
    yield from (row("filled", part) for part in result.filled)
    yield from (row("folded", factor) for factor in result.folded)
    yield from _dropped_rows(result.dropped)
    yield from _difference_rows(result.differences)
    yield from proof_rows(result.verify.get("bytes"), result.verify.get("forward"))


def iterations(result: "Iterations") -> Iterator[str]:
    yield f"{len(result.iterations)} iterations of {result.source}"
    for one in result.iterations:
        size = f"{size_text(one['write_bytes'])} to write" if "write_bytes" in one else ""
        yield row(
            str(one["iteration"]),
            f"{one['status']}: {one.get('error') or one.get('reason') or one.get('target') or size}",
        )


def estimate(result: "Estimate") -> Iterator[str]:
    target = _target_text(result.format, result.layout)
    yield f"{result.family or NAMELESS}, {count_text(result.parameters)} parameters, to {target}"
    yield from _loader_row(result)
    times = result.read_bytes / result.source_bytes
    yield row("read", f"{size_text(result.read_bytes)}, {times:.2f} times the weights")
    yield row("write", f"{size_text(result.write_bytes)} in {result.files:,} files")
    yield row("requests", f"{result.requests:,}, in {result.units:,} units")
    yield row("memory", f"{result.peak_worker_bytes >> 20} MiB a worker at most")
    if found := result.projection:
        cluster = f"{found['nodes']} nodes of {found['cpus']} CPUs and {found['gbit']:g} Gbit/s"
        yield row(
            "time", f"about {duration_text(found['seconds'])} on {cluster}, bound by {found['limit']} (projected)"
        )
    if found := result.checks.get("bytes"):
        alone = f", about {duration_text(found['seconds'])} by itself (projected)" if result.projection else ""
        yield row("read-back", f"{size_text(found['read_bytes'])}, on the same workers{alone}")
    if found := result.checks.get("forward"):
        ranks = f"{found['ranks']} ranks of {size_text(found['rank_bytes'])} at {found['layout']}"
        whole = (
            f"{'with' if found['whole_model'] else 'without'} the whole model ({size_text(found['whole_model_bytes'])})"
        )
        time = f"about {duration_text(found['seconds'])} on CPUs (projected)"
        yield row("forward", f"reads {size_text(found['read_bytes'])} on {ranks}, {whole}: {time}")
    if state := result.optimizer:
        fate = "kept, as fully_reshardable" if state["kept"] else "dropped"
        yield row("optimizer", f"{state['kind']}, {size_text(state['bytes'])}: {fate}")
    yield from (row("filled", part) for part in result.filled)
    yield from (row("folded", factor) for factor in result.folded)
    yield from _dropped_rows(result.dropped)
    yield from _difference_rows(result.differences)
    if result.ranks:
        yield ""
        yield "  stage  ranks  experts a rank  parameters a rank  holds"
    for rank in result.ranks:
        sizes = f"{rank['ranks']:>5}  {rank['experts_per_rank']:>14}  {count_text(rank['parameters_per_rank']):>17}"
        yield f"  {rank['pp']:>5}  {sizes}  {holdings_text(rank)}"


def inspection(result: "Inspection") -> Iterator[str]:
    yield result.path
    details = "".join(f", {name.replace('_', ' ')} {value}" for name, value in result.details.items())
    yield row("format", _target_text(result.format, result.layout) + details)
    counts = {"layers": result.layers, "MTP": result.mtp_layers, "experts": result.experts, "tokens": result.vocab_size}
    sizes = (f"{count} {name}" for name, count in counts.items() if count)
    yield row("family", ", ".join([result.family or ("none" if result.complete else "not recorded"), *sizes]))
    parameters = f"{count_text(result.parameters)} parameters, " if result.parameters else ""
    yield row("size", parameters + size_text(result.bytes))
    yield row("dtypes", ", ".join(f"{dtype} ({count} tensors)" for dtype, count in result.dtypes.items()))
    if result.iteration:
        yield row("iteration", result.iteration)
    if result.optimizer:
        yield row("optimizer", f"{result.optimizer['kind']}, {size_text(result.optimizer['bytes'])}")
    yield from (row("also", f"{rule} ({count})") for rule, count in result.dropped.items())
    yield from _difference_rows(result.differences)
    yield row("complete", "yes: the headers cover every tensor once" if result.complete else "unknown without --like")


def verification(result: "Verification") -> Iterator[str]:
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


def _first_rows(rows: list[str]) -> Iterator[str]:
    yield from rows[:MANY]
    if len(rows) > MANY:
        yield row("", f"... and {len(rows) - MANY} more; --json lists them all")


def difference(result: "Difference") -> list[str]:
    lines = list(_different(result))
    more = [f"... and {len(lines) - MAX_LINES} more; --json lists them all"] * (len(lines) > MAX_LINES)
    missing = len(result.only_in_a) + len(result.only_in_b)
    total = f"{len(result.different)} of {result.tensors} tensors differ, and {missing} are in only one checkpoint"
    return [*_grouped(result, total) * (len(lines) > MANY), *lines[:MAX_LINES], *more, total]


def _grouped(result: "Difference", total: str) -> list[str]:
    """Neighbouring layers with the same count share a line."""
    lines = [total]
    for by in ("layer", "module"):
        lines.append(f"By {by}:")
        for (different, tensors, _), group in itertools.groupby(
            enumerate(result.summary[f"by_{by}"]),
            lambda item: (item[1]["different"], item[1]["tensors"], _neighbours(*item)),
        ):
            rows = [found for _, found in group]
            name = "-".join(dict.fromkeys(str(found[by]) for found in (rows[0], rows[-1]))).replace("None", "others")
            errors = [found["max_error"] for found in rows]
            largest = "" if None in errors else f", maximum error {max(errors):.3g}"
            lines.append(f"  {name:<24} {different} of {tensors} differ{' in each' * (len(rows) > 1)}{largest}")
    return [*lines, ""]


def _neighbours(place: int, found: Mapping[str, Any]) -> object:
    return found["layer"] - place if found.get("layer") is not None else str(found)


def _different(result: "Difference") -> Iterator[str]:
    yield from (f"{name} is missing from B" for name in result.only_in_a)
    yield from (f"{name} is missing from A" for name in result.only_in_b)
    for found in result.different:
        errors = (
            f"{label} {'not finite' if found[key] is None else format(found[key], '.3g')}"
            for key, label in _ERRORS
            if key in found
        )
        yield ", ".join([found["message"], *errors])


def _target_text(format: str, layout: Mapping[str, Any] | None) -> str:
    from reshard.formats.registry import FORMATS  # too slow to import for --help

    return f"{format}, {Layout(**layout)}" if layout and FORMATS[format].parallel else format


def _loader_row(result: "Conversion | Estimate") -> Iterator[str]:
    if result.loader:
        built = f", as a {result.model_class} model" if result.model_class else ""
        yield row("loader", f"{result.loader}{built}. For another tool, give --loader")


def _dropped_rows(dropped: Mapping[str, int]) -> Iterator[str]:
    return (row("dropped", f"{rule} ({count})") for rule, count in dropped.items())


def _difference_rows(differences: list[dict[str, Any]]) -> Iterator[str]:
    for one in differences:
        if one["accepted"]:
            yield row("accepted", f"{one['name']}: {one['message']}")
        else:
            yield row("refused", f"without {accept_flags([one['name']])}: {one['message']}")


def proof_rows(bytes: Mapping[str, Any] | None, forward: Mapping[str, Any] | None) -> Iterator[str]:
    """Each level by itself, since each proves something else."""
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
