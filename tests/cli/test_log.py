"""What an operator finds in a job's log, and where its report goes."""

import logging
import re

import pytest
from click.testing import CliRunner

import reshard
from reshard.cli.app import app
from reshard.progress import Progress
from tests.support import plain_model

STAMP = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ "


@pytest.fixture
def source(tmp_path):
    return plain_model.save(tmp_path / "in", hidden=128, ffn=2048)


def test_the_log_opens_with_the_job_and_has_each_stage_and_a_summary(source, tmp_path, monkeypatch):
    monkeypatch.setattr("reshard.progress.LINE_EVERY", 0)
    words = ["convert", source, tmp_path / "out", "--to", "megatron", "--tp", 2, "--workers", 3, "--json"]
    lines = CliRunner().invoke(app, [*map(str, words), "--memory-per-worker", "16MiB"]).stderr.splitlines()
    assert all(re.match(STAMP, line) for line in lines)
    said = [re.sub(STAMP, "", line) for line in lines]
    assert said[:4] == [
        f"reshard {reshard.__version__}: convert llama",
        f"Source: {source} (hf)",
        f"Target: {tmp_path / 'out'} (megatron)",
        "Layout: TP2",
    ]
    assert re.fullmatch(r"Bytes: 7\.08 MB of weights, 7\.\d+ MB to write", said[4])
    assert said[5] == "Workers: 3, of 16 MiB, on the local executor"
    assert list(dict.fromkeys(line.split()[0] for line in said[6:])) == [
        "Kernels:",
        "Starting",
        "Converting:",
        "Reading",
        "Publishing",
        "Done",
    ]
    assert any(re.fullmatch(r"Converting: .* \(\d\d%\), .*B/s, .* left", line) for line in said)
    assert said[-1].endswith(f"bytes check passed, forward check not run; {tmp_path / 'out'} is published")


def test_what_the_stores_and_the_cluster_log_is_shown_only_when_asked_for(capsys):
    log = logging.getLogger("reshard")
    for show in (False, True):
        with Progress(show):
            log.info("Waiting for \x1b[2J")
    log.info("Over")
    assert re.fullmatch(rf"{STAMP}Waiting for \\x1b\[2J\n", capsys.readouterr().err)


def test_a_report_that_cannot_be_written_stops_the_job_before_any_work(source, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(reshard.StorageError, match=r"--report .*file/page\.html cannot be written"):
        reshard.convert(source, tmp_path / "out", "hf", report=tmp_path / "file/page.html")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_report_goes_to_a_bucket_with_the_targets_keys(source, bucket):
    options = {"to": "hf", "dst_options": bucket.options}
    with pytest.raises(reshard.StorageError, match=r"--report .*NoSuchBucket"):
        reshard.convert(source, f"{bucket.url}/out", **options, report="s3://no-such-bucket/page.html")
    assert bucket.names() == []
    for _ in range(2):  # a page inside the target does not stop a rerun
        reshard.convert(source, f"{bucket.url}/out", **options, report=f"{bucket.url}/out/page.html")
    page = bucket.contents("out")["page.html"].decode()
    assert "Bytes: passed" in page and f"reshard {reshard.__version__}" in page
    with pytest.raises(reshard.InputError, match="inside the source"):
        reshard.plan(f"{bucket.url}/out", "hf", src_options=bucket.options, report=f"{bucket.url}/out/plan.html")


@pytest.mark.parametrize(("path", "cover"), [("", "passed"), ("config.json", "not run")])
def test_a_plans_page_claims_only_what_was_checked(path, cover, source, tmp_path):
    reshard.plan(source / path, "megatron", report=tmp_path / "plan.html")
    verdicts = re.findall(r"<h2>(\w+: [a-z ]+)</h2>", (tmp_path / "plan.html").read_text())
    assert verdicts == [f"Cover: {cover}", "Bytes: not run", "Forward: not run"]
