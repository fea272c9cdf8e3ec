"""reshard as it was at another commit, to be timed in the same rounds as the checkout."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path


class Earlier:
    """One commit, built and installed below `parent`. It shares every dependency with the checkout."""

    def __init__(self, commit: str, parent: Path) -> None:
        self.commit = _git("rev-parse", "--short", "--verify", f"{commit}^{{commit}}").decode().strip()
        self.folder = (parent / self.commit).resolve()
        if not self.folder.exists():
            self._install()

    def _install(self) -> None:
        with tempfile.TemporaryDirectory() as source:
            subprocess.run(["tar", "-x", "-C", source], input=_git("archive", self.commit), check=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            offline = ["--no-index", "--no-deps", "--no-build-isolation"]
            subprocess.run([*pip, *offline, "--target", self.folder, source], check=True)

    def command(self, command: Sequence[object]) -> list[object]:
        """The same `python -m reshard ...`, run by this commit."""
        python, *words = command
        path = [str(self.folder)]
        if "PYTHONPATH" in os.environ:
            path.append(os.environ["PYTHONPATH"])
        return [
            "env",
            f"PYTHONPATH={os.pathsep.join(path)}",
            python,
            "-P",
            *words,
        ]  # -P keeps the checkout off the path


def _git(*words: str) -> bytes:
    return subprocess.check_output(["git", "-C", Path(__file__).parents[1], *words])
