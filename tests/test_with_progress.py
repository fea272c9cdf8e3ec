"""scripts/with-progress, which keeps `make demo` from falling silent."""

import runpy
import subprocess
import sys

import pytest

from tests.support.offline import ROOT

SCRIPT = ROOT / "scripts/with-progress"


@pytest.mark.parametrize(
    ("flags", "status", "expected"),
    [([], 0, ("Title\n", "")), ([], 3, ("Title\n", "said\n")), (["--every-line"], 3, ("Title\nsaid\n", ""))],
)
def test_it_keeps_the_status_and_loses_no_line_of_a_failure(flags, status, expected):
    command = [sys.executable, SCRIPT, *flags, "Title", "sh", "-c", f"echo said >&2; exit {status}"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (status, *expected)


def test_a_silent_command_is_shown_to_be_working(capsys):
    follow = runpy.run_path(SCRIPT)["follow"]
    follow.__globals__["LONGEST_SILENCE"] = 0.01
    with subprocess.Popen(["sleep", "0.5"], stdout=subprocess.PIPE, text=True) as child:
        follow(child, every_line=True)
    assert "still working" in capsys.readouterr().out
