"""Import an engine once, and run each job that arrives on stdin in a fork: python -m ...server vllm|sglang

A job leaves its answer in a file, and its exit status is a line on stdout.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
import traceback
from pathlib import Path
from types import ModuleType

from tests.engines.inside import loopback
from tests.engines.inside.findings import Findings

PATIENCE = 600  # seconds, after which a job is taken to hang


def _run(jobs: ModuleType, request: dict) -> None:
    signal.alarm(PATIENCE)
    gc.disable()  # the fork is short-lived
    findings = Findings()
    try:
        getattr(jobs, request["job"])(findings, **request["arguments"])
    except Exception as failure:
        findings.failure = f"{type(failure).__name__}: {failure}"[:600]
        findings.trace = traceback.format_exc()
    answer = vars(findings) | {"outside": loopback.REFUSED, "modules": list(sys.modules)}
    Path(request["answer"]).write_text(json.dumps(answer))
    os._exit(0)  # the engine's threads would keep the process alive


def _import_for_later_jobs(answer: Path) -> None:
    """The engines import a model's code as they first need it, which can take longer than the rest of a job."""
    for module in json.loads(answer.read_text())["modules"]:
        if module not in sys.modules:
            with contextlib.suppress(ImportError):  # it was made at run time, and has no file
                importlib.import_module(module)
    gc.freeze()


def main(engine: str) -> None:
    sys.addaudithook(loopback.audit)
    statuses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the engines print
    jobs = importlib.import_module(f"tests.engines.inside.{engine}.jobs")
    for module in jobs.WARM:
        importlib.import_module(module)
    gc.collect()
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        job = multiprocessing.get_context("fork").Process(target=_run, args=(jobs, request))
        job.start()
        job.join()
        if job.exitcode == 0:
            _import_for_later_jobs(Path(request["answer"]))
        print(job.exitcode, file=statuses, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
