"""The page: verdicts first, then the pictures that the result has data for."""

from collections.abc import Iterator, Mapping
from importlib import resources
from typing import Any

from reshard import gap_names
from reshard.gaps import accept_flags
from reshard.layout import Layout
from reshard.report import charts, verdicts
from reshard.report.job import Job, accepted_card, facts
from reshard.report.markup import Markup, join, note, section, table, tag
from reshard.text import NAMELESS, count_text, duration_text, size_text
from reshard.version import __version__

Result = Mapping[str, Any]
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_DAMAGE = (gap_names.NOT_FINITE, gap_names.ZEROS, "replica")  # the kinds of finding that need no record
_COVERED = "Every tensor is whole and accounted for, from the headers."
_TITLES = {"convert": "Conversion", "plan": "Plan", "verify": "Verification"}


def page(command: str, result: Result, job: Job) -> str:
    """The whole page, for the JSON result of this command."""
    proof = result.get("verify", result)
    forward = proof.get("forward")
    style = Markup(resources.files("reshard.report").joinpath("style.css").read_text())
    cards = _audit_verdicts(result) if result.get("alone") else _verdicts(proof, job.headers_read)
    locations = dict.fromkeys(result[key] for key in ("source", "target") if key in result)
    body = [
        tag("h1", _TITLES[command], tag("small", _subject(result))),
        note(" → ".join(locations)),
        tag("div", *cards, accepted_card(result, forward or {}), class_="verdicts"),
        facts(job),
        *_remarks(result, forward),
        *_charts(command, result, forward or {}),
        note(f"Made by reshard {__version__}."),
    ]
    meta = Markup(f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">')
    head = tag("head", meta, tag("title", f"reshard {command}"), tag("style", style))
    return "<!doctype html>\n" + tag("html", head, tag("body", join(body)), lang="en")


def _charts(command: str, result: Result, forward: Result) -> Iterator[Markup]:
    if result["ranks"]:
        yield charts.ranks(result["ranks"], result.get("layout"))
    if forward.get("modules"):
        yield charts.errors_by_layer(forward["modules"])
    if forward.get("experts"):
        yield charts.expert_map(forward["experts"])
    if command == "plan":
        yield _costs(result)
    else:
        yield charts.throughput(result["stages"], result["seconds"])


def _subject(result: Result) -> str:
    subject = f"{result['family'] or NAMELESS}, {result['format']}"
    if result.get("layout") and result["format"] != "hf":
        subject += f", {Layout(**result['layout'])}"
    return subject


def _verdicts(proof: Result, headers_read: bool) -> list[Markup]:
    return [_cover_card(headers_read), _bytes_card(proof.get("bytes")), _forward_card(proof.get("forward"))]


def _cover_card(headers_read: bool) -> Markup:
    if headers_read:
        return _card("Cover", True, _COVERED)
    return _card("Cover", None, "Planned from a config alone: no checkpoint was opened.")


def _bytes_card(check: Result | None) -> Markup:
    if not check:
        return _card("Bytes", None, "Digests were not compared.")
    if check["ok"]:
        return _card("Bytes", True, f"The digests of {check['tensors']:,} tensors match.")
    return _card("Bytes", False, f"{check['first_mismatch']['message']} ({check['mismatches']} in all).")


def _forward_card(check: Result | None) -> Markup:
    if not check:
        return _card("Forward", None, "The models were not run.")
    if check["ok"]:
        verdict = f"Both models compute the same{verdicts.left_out_text(check)}."
    else:
        verdict = check["first_mismatch"]["message"]
    return _card("Forward", check["ok"], f"{verdict} The check took {duration_text(check['seconds'])}.")


def _audit_verdicts(result: Result) -> Iterator[Markup]:
    failures = [finding for finding in result["findings"] if not finding["accepted"]]
    unreadable = [finding for finding in failures if finding["kind"] == "unreadable"]
    damage = [finding for finding in failures if finding["kind"] in _DAMAGE]
    changes = [finding for finding in failures if finding["kind"] not in ("unreadable", *_DAMAGE)]
    yield _findings_card("Cover", unreadable, _COVERED)
    if unreadable:
        yield _card("Scan", None, "The values were not read.")
    else:
        accepted = f", but for what is accepted: {', '.join(result['accepted'])}" if result["accepted"] else ""
        yield _findings_card("Scan", damage, f"{result['bytes']['tensors']:,} tensors show no damage{accepted}.")
    record = f"Compared with {verdicts.record_text(result['record'])}."
    if changes or (result["record"] and not unreadable):
        yield _findings_card("Record", changes, record)
    else:
        yield _card("Record", None, record)


def _findings_card(level: str, findings: list[Result], passed: str) -> Markup:
    if findings:
        return _card(level, False, f"{findings[0]['message']} ({len(findings)} in all).")
    return _card(level, True, passed)


def _card(level: str, ok: bool | None, text: str) -> Markup:
    verdict = {True: "passed", False: "failed", None: "not run"}[ok]
    return tag(
        "div",
        tag("h2", f"{level}: {verdict}"),
        tag("p", text),
        class_=f"card {verdict.replace(' ', '-')}",
        id=level.lower(),
    )


def _remarks(result: Result, forward: Result | None) -> Iterator[Markup]:
    dropped = [f"Dropped: {rule} ({count})" for rule, count in result.get("dropped", {}).items()]
    findings = [
        f"Accepted: {one['message']}" if one["accepted"] else one["message"] for one in result.get("findings", ())
    ]
    for title, lines in (
        ("Differences", [_refusal(one) for one in result.get("differences", ()) if not one["accepted"]]),
        ("Folded into the weights", result.get("folded", [])),
        ("Findings", findings),
        ("Equal experts", [", ".join(group) for group in result.get("equal_experts", ())]),
        ("Warnings", result["warnings"] + dropped),
        ("What ran", forward["summary"] if forward else []),
    ):
        if lines:
            yield section(title, tag("ul", *(tag("li", line) for line in lines)))


def _refusal(difference: Result) -> str:
    return f"Refused without {accept_flags([difference['name']])}: {difference['message']}"


def _costs(plan: Result) -> Markup:
    costs = {
        "Parameters": count_text(plan["parameters"]),
        "Read": size_text(plan["read_bytes"]),
        "Written": size_text(plan["write_bytes"]),
        "Files": f"{plan['files']:,}",
        "Requests": f"{plan['requests']:,}",
        "Memory a worker": f"{plan['peak_worker_bytes'] >> 20} MiB",
    }
    if projected := plan["projection"]:
        ends = [duration_text(projected[key]) for key in ("least_seconds", "most_seconds")]
        costs[f"Projected on {projected['nodes']} nodes"] = " to ".join(ends)
    return section("Costs", table(costs, [costs.values()]))
