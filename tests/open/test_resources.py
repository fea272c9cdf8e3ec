"""What an open model reads, holds and leaves behind."""

import gc
import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psutil
import pytest
import safetensors

import reshard
from reshard.planner import measures
from reshard.run.supply import LANES
from tests.support import plain_model, weights
from tests.support.hub import mock_hub
from tests.support.offline import ROOT

UP = "model.layers.1.mlp.up_proj.weight"
SMALL = {"memory_per_worker": "16MiB"}  # batches of 1 MiB, so that a model of 27 MB takes many


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    plain_model.save(folder)
    return folder


def fetched(proxy):
    """The bytes that were asked of the store since the last call."""
    spans = [request.headers["Range"].removeprefix("bytes=").split("-") for request in proxy.requests]
    proxy.requests.clear()
    return sum(int(last) - int(first) + 1 for first, last in spans)


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy", "verl"])
def test_a_slice_fetches_its_share_and_nothing_is_written(to, model, bucket, proxy, tmp_path):
    reshard.convert(model, tmp_path / "run", to, **({"world_size": 3} if to == "verl" else {"tp": 2}))
    whole = weights.load(model)[UP]
    with reshard.open(bucket.upload(tmp_path / "run", "run"), src_options=proxy.options) as opened:
        assert not any(request.writes for request in proxy.requests)
        proxy.requests.clear()
        before = opened.read_bytes
        assert weights.same_bits(opened.get_slice(UP)[1536:2560], whole[1536:2560])
        assert whole.nbytes / 4 <= opened.read_bytes - before == fetched(proxy) <= 1.1 * whole.nbytes / 4
        weights.assert_same(opened.get_tensors(), model)
        assert not any(request.writes for request in proxy.requests)


@pytest.mark.parametrize("dtype", ["keep", "fp8"])
def test_items_read_the_source_once_and_in_its_order(dtype, model):
    with safetensors.safe_open(model / "model.safetensors", "pt") as saved:
        order = saved.offset_keys()
    with reshard.open(model, dtype=dtype, loader="vllm", memory_per_worker="48MiB") as opened:
        keys = [key for key, _ in opened.items()]
        assert keys == opened.offset_keys() and sorted(keys) == opened.keys()
        assert [key for key in keys if key in order] == order
        assert opened.read_bytes <= 1.01 * (model / "model.safetensors").stat().st_size


def test_items_hold_bounded_memory(tmp_path):
    plain_model.save(tmp_path, layers=16, ffn=2048)
    assert (tmp_path / "model.safetensors").stat().st_size > 48 << 20
    with reshard.open(tmp_path, **SMALL) as opened:
        tracemalloc.start()
        try:
            largest = max(tensor.nbytes for _, tensor in opened.items())
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert largest < peak < (16 << 20) + largest


def test_numpy_needs_no_torch_and_no_file_is_written(model):
    script = f"""
import os, sys
sys.modules["torch"] = None
def audit(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR | os.O_CREAT)
    if writes or event in ("os.mkdir", "os.rename", "os.remove"):
        os._exit(9)
sys.addaudithook(audit)
import reshard
with reshard.open({str(model)!r}, "np", dtype="fp8", loader="vllm") as model:
    print(*sorted({{array.dtype.name for _, array in model.items()}}))
try:
    reshard.open({str(model)!r}, "pt")
except reshard.InputError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-B", "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[0] == "bfloat16 float32 float8_e4m3fn"
    assert "needs torch" in done.stdout


def connections_to(port):
    return [one for one in psutil.Process().net_connections("tcp") if one.raddr and one.raddr.port == port]


def our_threads():
    return {thread for thread in threading.enumerate() if "process_request" not in thread.name}  # the proxy's


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
def test_leaving_early_ends_every_thread_and_connection(model, bucket, proxy):
    url = bucket.upload(model, "run")
    threads = our_threads()
    held = threading.Event()
    is_held = threading.Event()
    with reshard.open(url, like=url, src_options=proxy.options, **SMALL) as opened:
        tensors = opened.items()
        next(tensors)
        proxy.rule = lambda request: is_held.set() or held
        reading = ThreadPoolExecutor(1)
        waiting = reading.submit(opened.get_tensor, UP)
        assert is_held.wait(30) and connections_to(proxy.server_port)
    with pytest.raises(reshard.ReshardError):
        waiting.result(30)
    reading.shutdown()
    assert our_threads() <= threads and connections_to(proxy.server_port) == []
    held.set()
    with pytest.raises(reshard.InputError, match="is closed"):
        next(tensors)
    with pytest.raises(reshard.InputError, match="is closed"):
        opened.get_tensor(UP)


@pytest.mark.usefixtures("no_collector")
def test_a_refusal_ends_its_connections(model, bucket, proxy):
    with pytest.raises(reshard.InputError, match="layers"):
        reshard.open(bucket.upload(model, "run"), src_options=proxy.options, layers=[9])
    assert proxy.requests and connections_to(proxy.server_port) == []


@pytest.mark.usefixtures("no_collector")
def test_a_model_on_the_hub(model, monkeypatch):
    with mock_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.endpoint)
        hub.commit_folder(model)
        with reshard.open("hf://org/model") as opened:
            weights.assert_same(opened.get_tensors(), model)
        assert [connections_to(urlsplit(url).port) for url in (hub.endpoint, hub.cdn)] == [[], []]


def test_closing_stops_another_thread_that_is_measuring(tmp_path, monkeypatch):
    """Its running tasks have read already, so only those that are cancelled can tell it."""
    plain_model.save(tmp_path, layers=1, ffn=16384)
    share = measures.share
    are_held = threading.Semaphore(0)
    released = threading.Event()
    shutdown = ThreadPoolExecutor.shutdown

    def held(*arguments):
        are_held.release()
        released.wait(30)
        return share(*arguments)

    def cancel_and_release(threads, **options):
        shutdown(threads, wait=False, **options)
        released.set()
        shutdown(threads)

    monkeypatch.setattr(measures, "share", held)
    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", cancel_and_release)
    reading = ThreadPoolExecutor(1)
    with reshard.open(tmp_path, dtype="nvfp4", loader="vllm", memory_per_worker="24MiB") as opened:
        waiting = reading.submit(opened.get_tensor, "model.layers.0.mlp.up_proj.weight")
        assert all(are_held.acquire(timeout=30) for _ in range(LANES.tasks))
    with pytest.raises(reshard.InputError, match="is closed"):
        waiting.result(30)
    reading.shutdown()


def test_many_threads_read_at_once(model):
    with reshard.open(model, **SMALL) as opened, ThreadPoolExecutor(6) as threads:
        tensors = threads.map(opened.get_tensor, opened.keys())
        weights.assert_same(dict(zip(opened.keys(), tensors, strict=True)), model)


def test_a_forked_process_is_refused_and_does_not_hang(model, monkeypatch):
    with reshard.open(model) as opened:
        monkeypatch.setattr(os, "getpid", os.getppid)
        with pytest.raises(reshard.InputError, match="forked"):
            opened.get_tensor(UP)
