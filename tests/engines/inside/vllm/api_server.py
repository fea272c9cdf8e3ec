"""Run `vllm serve` in a process of its own, and send it requests."""

import contextlib
import json
import multiprocessing
import os
import socket
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator

from vllm.entrypoints.cli.main import main


def flags_of(options: dict) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", value if isinstance(value, str) else json.dumps(value)]
    return flags


def _serve(words: list[str]) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="1", VLLM_WORKER_MULTIPROC_METHOD="fork")
    sys.argv = words
    main()


@contextlib.contextmanager
def serving(words: list[str]) -> Iterator[str]:
    """The URL of the server that this command starts, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        _, port = free.getsockname()
    url = f"http://127.0.0.1:{port}"
    command = [*words, "--host", "127.0.0.1", "--port", str(port)]
    server = multiprocessing.get_context("fork").Process(target=_serve, args=(command,))
    server.start()
    try:
        while not _is_ready(url):
            if not server.is_alive():
                raise RuntimeError("vllm serve has stopped")
            time.sleep(0.3)
        yield url
    finally:
        server.terminate()
        server.join()


def _is_ready(url: str) -> bool:
    try:
        return send(url, "/health")[0] == 200
    except OSError:
        return False


def send(url: str, path: str, body: dict | None = None) -> tuple[int, str]:
    """The status and the text. Without a body it is a GET."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url + path, data, {"Content-Type": "application/json"})
    try:
        with urllib.request.urlopen(request, timeout=60) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
