"""The settings of scripts/offline, for a process that was started without it."""

import atexit
import runpy
import shutil
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def go_offline():
    """Call before Ray, botocore or huggingface_hub is imported: they read the environment once."""
    home = tempfile.mkdtemp(prefix="offline-home-")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    runpy.run_path(str(ROOT / "scripts/offline"))["go_offline"](home)
