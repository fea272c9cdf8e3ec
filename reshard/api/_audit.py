"""reshard.verify with one checkpoint: scan it for damage, and hold it against its own reshard.json."""

import dataclasses
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from reshard import gap_names, gaps
from reshard.api._record import Finding, StoredManifest, find_record, match_by_digest, tensor_findings
from reshard.api.options import Options
from reshard.api.results import Verification
from reshard.checkpoint import padding_rows
from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.optimizer import is_state
from reshard.checkpoint.run_state import is_padding
from reshard.checkpoint.side_files import MANIFEST
from reshard.edits import optimizer
from reshard.errors import InputError
from reshard.formats.hf.files import holds_weights
from reshard.formats.hf.format import HF
from reshard.formats.peft import read as peft
from reshard.formats.peft.read import FORMAT as PEFT
from reshard.progress import Progress
from reshard.run import manifest
from reshard.run.checks import damage
from reshard.run.checks.experts import equal_experts
from reshard.run.checks.readback import as_recorded
from reshard.run.checks.scan import Survey, describe_replica
from reshard.sources.bare import by_keys, open_arrays
from reshard.sources.unpublished import refuse_unpublished
from reshard.version import __version__

_DAMAGE = {gap_names.NOT_FINITE: "holds NaN or infinity", gap_names.ZEROS: "holds nothing but zeros"}


class _Opened(NamedTuple):
    checkpoint: Checkpoint | None  # None where a record shows that it once was whole
    record: StoredManifest | None
    findings: list[Finding]
    warnings: list[str]


def audit(asked: Options) -> Verification:
    """Whether the source is free of damage, and is what its record says."""
    started = time.monotonic()
    gaps.require_applicable([gaps.Gap(name, "") for name in _DAMAGE], asked.request.accept)
    checkpoint, record, findings, warnings = _open(asked)
    accept = [*asked.request.accept, *(record.accepted if record else ())]
    survey = Survey({}, [])
    read_bytes = 0
    with Progress(asked.progress, asked.on_progress) as progress:
        progress.record(f"reshard {__version__}: verify {asked.source.store.url}")
        if checkpoint:
            with asked.scanner(checkpoint, checkpoint, progress) as scanner:
                survey = scanner.examine(checkpoint, list(checkpoint.stored), checkpoint.replicas, "Reading")
            read_bytes = scanner.traffic.bytes
            findings += _damage_findings(checkpoint, survey, accept)
    compared = False
    if checkpoint and record:
        differing, compared = _against_record(checkpoint, survey, record)
        findings += differing
        if not compared:
            warnings.append(f"{MANIFEST} holds no digests that fit these weights, so a changed value would not show.")
    failures = [finding._asdict() for finding in findings if not finding.accepted]
    first = failures[0] if failures else None
    return Verification(
        ok=not failures,
        level="bytes",
        source=asked.source.store.url,
        target=checkpoint.store.url if checkpoint else asked.source.store.url,
        **_description(checkpoint, record),
        first_mismatch=first,
        world_size=None,
        bytes={
            "ok": not failures,
            "tensors": len(survey.digests),
            "converted": 0,
            "mismatches": len(failures),
            "first_mismatch": first,
            "read_bytes": read_bytes,
        },
        forward=None,
        seconds=round(time.monotonic() - started, 3),
        stages=progress.stages,
        ranks=[],
        warnings=warnings,
        alone=True,
        record=record.summary(compared) if record else None,
        findings=[finding._asdict() for finding in findings],
        accepted=sorted({finding.kind for finding in findings if finding.accepted}),
        equal_experts=equal_experts(checkpoint, survey.tallies) if checkpoint else [],
    )


def _open(asked: Options) -> _Opened:
    """The checkpoint, with its record if it has one."""
    store = asked.source.store
    iteration = asked.source.reading.iteration
    record, warnings = find_record(store, iteration)
    if record is None:
        checkpoint = _open_weights(asked, None)
        if not warnings and checkpoint.store.url != store.url:  # it was found in a folder below
            record, warnings = find_record(checkpoint.store, None)
        if record is None:
            asked.require_rope_order_applies(checkpoint.format)
            checkpoint, notes = _with_state(checkpoint, asked, None)
            return _Opened(checkpoint, None, [], warnings + notes)
    return _open_recorded(asked, record)


def _open_recorded(asked: Options, record: StoredManifest) -> _Opened:
    """Open a checkpoint that has a record. It was whole once, so a failure to open it is a finding."""
    refuse_unpublished(record.store, record.store.files())
    name = record.store.name(MANIFEST)
    source = asked.source
    if source.like is not None or source.reading != ReadOptions(iteration=source.reading.iteration):
        raise InputError(
            f"{name} describes this checkpoint as it is, so leave out --like, --mtp, --rope-interleaved and "
            "--drop-dummy-heads."
        )
    if asked.request.optimizer == "keep" and not record.has_state:
        raise InputError(f"{name} lists no optimizer state. Leave out --optimizer keep.")
    findings = list(record.file_findings())
    try:
        checkpoint, warnings = _with_state(_open_weights(asked, record), asked, record)
    except InputError as error:
        unreadable = Finding("unreadable", f"It cannot be opened: {str(error).rstrip('.')}")
        return _Opened(None, record, [*findings, unreadable], [])
    family = record.manifest.get("family")
    if family and not checkpoint.model.family_name and not findings:
        raise InputError(f"{name} names its tensors as the family {family!r} does. Install that family's plug-in.")
    return _Opened(checkpoint, record, findings, warnings)


def _open_weights(asked: Options, record: StoredManifest | None) -> Checkpoint:
    """The checkpoint, or the bare arrays of an adapter, which is no model but can be scanned."""
    store = asked.source.store
    if record and record.manifest.get("format") == PEFT:
        return open_arrays(store, peft.WEIGHTS[:1], PEFT)
    if store.get(peft.CONFIG) is not None:
        files = store.files()
        if not holds_weights(files):
            weights = next((path for path in peft.WEIGHTS if path in files), peft.WEIGHTS[0])
            return open_arrays(store, [weights], PEFT)
    checkpoint = asked.source.open()
    # The release that wrote it may have had no family for it, or none for all its tensors.
    recorded_by_keys = record is not None and record.manifest.get("family", "") is None
    if recorded_by_keys and checkpoint.format == HF.name and checkpoint.model.family_name:
        return by_keys(checkpoint)
    return checkpoint


def _with_state(checkpoint: Checkpoint, asked: Options, record: StoredManifest | None) -> tuple[Checkpoint, list[str]]:
    """The checkpoint with its optimizer state, or else with a warning if it has some that cannot be read."""
    choice = asked.request.optimizer
    required = choice == "keep" or (record is not None and record.has_state)
    if choice == "drop" or not (required or checkpoint.optimizer):
        return checkpoint, []
    if record:
        checkpoint = padding_rows.as_written(checkpoint, record.manifest["tensors"])
    try:
        return optimizer.keep(checkpoint, optimizer.read_state(checkpoint)), []
    except InputError as error:
        cause = f"The optimizer state of {checkpoint.store.url} cannot be scanned. {error}"
        if required:
            raise InputError(f"{cause} To check the weights alone, give --optimizer drop.") from error
        return checkpoint, [cause]


def _damage_findings(checkpoint: Checkpoint, survey: Survey, accept: list[str]) -> Iterator[Finding]:
    for kind, damaged in damage.by_kind(damage.find(checkpoint, survey.tallies)).items():
        for number, one in enumerate(damaged):
            place = f" ({damage.place(checkpoint, one.stored)})" if number < damage.NAMED else ""
            file = checkpoint.stored[one.stored].parts[0].blob.path
            message = f"{one.tensor}{place} {_DAMAGE[kind]}"
            yield Finding(kind, message, one.tensor, file, gaps.is_accepted(kind, accept))
    for replica in survey.unequal:
        message = describe_replica(replica, checkpoint)
        yield Finding("replica", message, replica.part.piece.tensor, replica.part.blob.path)


def _against_record(checkpoint: Checkpoint, survey: Survey, record: StoredManifest) -> tuple[list[Finding], bool]:
    """What differs, and whether a changed value would have shown."""
    actual = as_recorded(checkpoint, survey)
    if checkpoint.format == PEFT:
        matched = match_by_digest(record.tensors, actual) if record.has_digests else None
        return matched or [], matched is not None or bool(manifest.weight_hashes(record.manifest))
    recorded = record.tensors
    if not checkpoint.training:
        recorded = {name: tensor for name, tensor in recorded.items() if not (is_state(name) or is_padding(name))}
    findings = list(tensor_findings(recorded, actual, record.has_digests))
    for number, finding in enumerate(findings[: damage.NAMED]):
        if finding.tensor in actual and finding.kind == "values":
            place = damage.place(checkpoint, finding.tensor)
            findings[number] = finding._replace(message=f"{finding.message} ({place})")
    return findings, record.has_digests


def _description(checkpoint: Checkpoint | None, record: StoredManifest | None) -> dict[str, Any]:
    if checkpoint is None:
        assert record
        known = record.manifest
        return {"format": str(known.get("format")), "family": known.get("family"), "layout": None}
    layout = checkpoint.layout
    return {
        "format": checkpoint.format,
        "family": checkpoint.model.family_name,
        "layout": dataclasses.asdict(layout) if layout else None,
    }
