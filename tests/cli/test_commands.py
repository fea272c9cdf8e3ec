"""The command line's contract: streams, JSON keys and exit statuses."""

import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

from reshard.cli.app import app
from tests.support import golden, weights
from tests.support.command_line import run


@pytest.fixture
def source(tmp_path):
    return golden.unpack("mixtral_tp2ep2", tmp_path) / "hf"


def test_json_is_one_object_and_progress_goes_to_standard_error(source, tmp_path):
    layout = ["--to", "MCORE", "--tensor-model-parallel-size", 2, "--expert-model-parallel-size", 2, "--json"]
    keys = {
        ("plan", source, *layout): {
            "parameters",
            "read_bytes",
            "write_bytes",
            "files",
            "requests",
            "peak_worker_bytes",
        },
        ("convert", source, tmp_path / "out", *layout): {
            "read_bytes",
            "write_bytes",
            "resumed_bytes",
            "seconds",
            "executor",
            "verify",
        },
        ("verify", source, tmp_path / "out", "--json"): {"ok", "first_mismatch"},
        ("diff", source, tmp_path / "out", "--json"): {"ok", "different"},
        ("inspect", tmp_path / "out", "--json"): {"format", "family", "layout", "dtypes", "complete"},
        ("args", tmp_path / "out", "--json"): {"flags"},
    }
    for words, wanted in keys.items():
        status, out, err = run(*words)
        assert status == 0 and json.loads(out).keys() >= wanted
        assert words[0] != "convert" or "(100%)" in err
        assert "\r" not in err and "\x1b" not in err


def test_summaries_name_each_level_of_proof(source, tmp_path):
    _, out, _ = run("convert", source, tmp_path / "out", "--to", "megatron-legacy", "--tp", 2, "--ep", 2)
    assert "TP2 x EP2" in out and "digests of 41 tensors match" in out and "not run" in out
    assert "layers 0-1" in run("plan", source / "config.json", "--to", "megatron", "--nodes", 4)[1]
    assert "megatron-legacy, TP2 x EP2" in run("inspect", tmp_path / "out")[1]


@pytest.mark.parametrize("command", ["verify", "diff"])
def test_a_difference_is_status_1(source, command):
    weights.edit(source, lambda tensors: tensors["model.norm.weight"].mul_(2))
    status, out, _ = run(command, source, source.parent / "legacy")
    assert status == 1 and "norm differs" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tp", 3], "--tp 2 or 4"),
        (["--tp", 0], "1 or more"),
        (["--dtype", "int3"], "Choose from"),
        (["--memory-per-worker", "lots"], "512MiB"),
        (["--src-option", "hunter2"], "KEY=VALUE"),
        (["--report", "out.txt"], ".html"),
        (["--like", "/no/such/folder"], "no config"),
    ],
)
def test_bad_input_is_status_2_with_one_message_and_no_write(source, tmp_path, flags, message):
    status, out, err = run("convert", source, tmp_path / "out", "--to", "megatron", *flags)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err and "hunter2" not in err
    assert not (tmp_path / "out").exists()


def test_the_source_is_never_written_to(source, tmp_path):
    before = weights.contents(source)
    (tmp_path / "link").symlink_to(source)
    for target in (source, source / "out", tmp_path / "link/out", source.parent):
        assert run("convert", source, target, "--to", "hf", "--overwrite")[0] == 2
    assert weights.contents(source) == before


def test_overwrite_removes_only_what_reshard_recorded(source, tmp_path):
    target = tmp_path / "out"
    target.mkdir()
    (target / "notes.txt").write_text("mine")
    assert run("convert", source, target, "--to", "hf")[0] == 2
    assert weights.contents(target) == {"notes.txt": b"mine"}
    (target / "notes.txt").unlink()
    assert run("convert", source, target, "--to", "megatron")[0] == 0
    (target / "iter_0000001/notes.txt").write_text("mine")
    assert run("convert", source, target, "--to", "hf")[0] == 2
    assert run("convert", source, target, "--to", "hf", "--overwrite")[0] == 0
    assert weights.contents(target).keys() == {*weights.contents(source), "reshard.json", "iter_0000001/notes.txt"}


def test_a_name_from_a_checkpoint_cannot_drive_the_terminal(source, tmp_path):
    weights.edit_config(source, model_type="\x1b[2J\nllama")
    status, _, err = run("plan", source, "--to", "megatron")
    assert status == 2 and "\x1b" not in err and err.count("\n") == 1


def test_a_terminal_gets_a_bar(source, tmp_path):
    reader, terminal = pty.openpty()
    words = [sys.executable, "-m", "reshard", "convert", source, tmp_path / "out", "--to", "hf"]
    subprocess.run(words, stderr=terminal, stdout=subprocess.DEVNULL, check=True, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    drawn = os.read(reader, 1 << 16).decode()
    assert "━" in drawn and "Converting" in drawn


def test_help_loads_nothing_heavy_and_has_an_example_for_each_command():
    code = "import sys; from reshard.cli.app import app; print({'numpy', 'ray', 'rich', 'torch'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
    for command in app.commands.values():
        assert f"reshard {command.name} " in run(command.name, "--help")[1].split("Example", 1)[1]


def test_a_shell_can_complete_commands_and_flags(monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/zsh")
    assert "#compdef reshard" in run("--show-completion")[1]
    assert "_RESHARD_COMPLETE" in run("--show-completion", "bash")[1]
    assert run("--show-completion", "csh")[0] == 2
    asked = {"_RESHARD_COMPLETE": "bash_complete", "COMP_WORDS": "reshard convert --ov", "COMP_CWORD": "2"}
    assert CliRunner().invoke(app, prog_name="reshard", env=asked).stdout == "plain,--overwrite\n"


def test_home_and_relative_paths(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(source)
    assert run("convert", ".", "~/out/", "--to", "torch_dist")[0] == 0
    assert run("verify", "~/mixtral_tp2ep2/hf", "../../out")[0] == 0


def test_a_conversion_with_no_forward_check_does_not_import_it():
    code = "import sys, reshard.api.convert; print([name for name in sys.modules if 'reshard.forward' in name])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
