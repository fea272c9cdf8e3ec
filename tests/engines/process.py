"""One long-lived process of an engine, which runs many jobs for the price of one import."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.engines.installed import site_folder
from tests.support.offline import ROOT

PYTHON = ROOT / ".tools/engines/bin/python"
SETTINGS = {
    # Without these two, each engine opens a socket towards a public address to learn its own.
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "SGLANG_USE_CPU_ENGINE": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CONFIGURE_LOGGING": "0",
    "TORCHDYNAMO_DISABLE": "1",
    "OMP_NUM_THREADS": "1",
    # Compiling the engines takes longer than importing them, so the bytecode is kept.
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONPYCACHEPREFIX": str(ROOT / ".tools/engines-bytecode"),
}


def require_installed() -> None:
    if PYTHON.exists():
        return
    message = "vLLM and SGLang are not installed. Run scripts/install-engines."
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)


def environment(folder: Path) -> dict[str, str]:
    """For a process of an engine that has reshard installed beside it."""
    return os.environ | SETTINGS | {"PYTHONPATH": f"{site_folder(folder / 'site')}{os.pathsep}{ROOT}"}


class EngineProcess:
    def __init__(self, engine: str, folder: Path) -> None:
        require_installed()
        self.log = folder / "log"
        self._answer = folder / "answer.json"
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [PYTHON, "-m", "tests.engines.inside.server", engine],
                cwd=folder,
                env=environment(folder),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,  # so that `close` also ends a job that is under way
            )

    def run(self, job: str, **arguments: object) -> dict:
        """Call a function of the engine's `jobs` module, and return what it found."""
        self._answer.unlink(missing_ok=True)
        request = {"job": job, "arguments": arguments, "answer": self._answer}
        with contextlib.suppress(BrokenPipeError):  # the log says why
            print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
        status = self._process.stdout.readline().strip()
        if status != "0":
            raise RuntimeError(f"The engine gave no answer (status {status!r}):\n{self.log.read_text()[-4000:]}")
        answer = json.loads(self._answer.read_text())
        assert not answer["outside"], f"The engine tried to reach {answer['outside']}"
        return answer

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError):
            self._process.communicate()
