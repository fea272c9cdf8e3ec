"""Fuzz one parser, guided by coverage. It is not part of CI: `pip install atheris` first.

python -m tests.fuzz.run_atheris torch_zip -max_total_time=60
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["reshard"]):
    from tests.fuzz import targets

if __name__ == "__main__":
    target = getattr(targets, sys.argv[1])
    with tempfile.TemporaryDirectory() as corpus:
        Path(corpus, "seed").write_bytes(targets.seeds()[target])
        limits = ["-timeout=5", "-rss_limit_mb=1024", "-max_len=4096"]
        atheris.Setup([sys.argv[0], corpus, *limits, *sys.argv[2:]], lambda data: targets.attempt(target, data))
        atheris.Fuzz()
