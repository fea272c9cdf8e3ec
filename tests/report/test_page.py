"""The report, as headless Chromium shows it."""

import os
import re
import shutil
import subprocess

import pytest

import reshard
from tests.support import golden, weights

HOSTILE = "<img src=x onerror=document.title=1337>\"'&"


def rendered(page):
    """The document after Chromium has loaded it. A screenshot is left beside the page."""
    if not shutil.which("chromium"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    words = ["chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    words += ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    words += [f"--user-data-dir={page.parent / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    words += ["--window-size=1020,1200", f"--screenshot={page.with_suffix('.png')}", "--dump-dom", page.as_uri()]
    document = subprocess.run(words, capture_output=True, text=True, check=True, timeout=200).stdout
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert not re.search(r"<(script|img|link|iframe)", document)
    return document


@pytest.mark.slow
def test_a_failed_forward_check_marks_the_layer_and_the_expert(tmp_path):
    folder = golden.unpack("mixtral_tp2ep2", tmp_path / HOSTILE)
    weights.edit(folder / "hf", lambda t: t["model.layers.1.block_sparse_moe.experts.2.w2.weight"].mul_(1.03))
    reshard.verify(folder / "hf", folder / "legacy", level="forward", report=tmp_path / "report.html")
    document = rendered(tmp_path / "report.html")
    assert re.findall(r"<h2>(\w+: [a-z ]+)</h2>", document) == ["Cover: passed", "Bytes: failed", "Forward: failed"]
    assert re.findall(r'<rect[^>]*class="over"[^>]*><title>([^:]*)', document) == ["layer 1, expert 2"]
    assert re.search(r'<circle[^>]*class="over"[^>]*><title>1 ', document)
    assert "TP 1, experts 2-3" in document and "Reading B" in document
    assert re.search(r"The check took [\d.]+ (s|min)", document)
    assert "&lt;img src=x" in document and "<title>reshard verify</title>" in document


@pytest.mark.slow
def test_convert_and_plan_say_what_was_not_run(tmp_path):
    source = golden.unpack("qwen3_moe_pp2ep2", tmp_path) / "hf"
    reshard.convert(source, tmp_path / "out", "megatron", pp=2, ep=2, report=tmp_path / "convert.html")
    document = rendered(tmp_path / "convert.html")
    assert "Bytes: passed" in document and "Forward: not run" in document and "layers 2-3; output" in document
    reshard.plan(source, "megatron", pp=2, nodes=4, report=tmp_path / "plan.html")
    document = rendered(tmp_path / "plan.html")
    assert "Bytes: not run" in document and "Projected on 4 nodes" in document
