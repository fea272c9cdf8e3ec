"""Input past a limit, and a machine short of memory, are named as such."""

import json
import struct
import subprocess
import sys
import threading

import pytest

from reshard.cli.output import failures
from reshard.containers import pickle_opcodes, torchzip, unpickle
from reshard.containers.documents import json_object, yaml_document
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError
from reshard.storage import open_store
from tests.support import golden

# The limit is set once the imports are done, so that it does not depend on how much they map.
SHORT_OF_MEMORY = """
import resource, sys
from reshard.cli.app import app
import reshard.api.inspect
limit = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (64 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
app(sys.argv[1:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
@pytest.mark.parametrize("name", ["torch_dist/iter_0000010/.metadata", "hf/config.json"])
def test_lack_of_memory_is_not_damage(tmp_path, name):
    folder = golden.unpack("llama_tp2pp2", tmp_path)
    data = (folder / name).read_bytes()
    if name.endswith(".json"):
        data = b'{"notes": [' + b"{}," * 2_000_000 + b"{}]," + data[1:]
    else:
        data = data[:2] + b"](" + b"}" * 2_000_000 + b"e0" + data[2:]  # a list that is built, and then dropped
    (folder / name).write_bytes(data)
    command = [sys.executable, "-c", SHORT_OF_MEMORY, "inspect", folder / name.split("/")[0], "--json"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 3
    assert ran.stderr.startswith("error: reshard ran out of memory while reading")
    assert "Traceback" not in ran.stderr
    assert json.loads(ran.stdout)["ok"] is False


def test_no_room_for_a_thread_is_no_traceback(capsys):
    usual = threading.stack_size(1 << 60)
    try:
        with pytest.raises(SystemExit, match="3"), failures(as_json=False):
            threading.Thread().start()
    finally:
        threading.stack_size(usual)
    assert capsys.readouterr().err.startswith("error: reshard ran out of memory or of threads")


def arrays(folder, name, head, size=0, tail=b""):
    with open(folder / name, "wb") as file:
        file.write(head)
        file.seek(max(size, len(head)))  # a hole
        file.write(tail)
    store = open_store(folder)
    return file_arrays(store, name, store.files()[name])


def test_a_safetensors_header(tmp_path):
    with pytest.raises(InputError, match="limit of 100 MB"):
        arrays(tmp_path, "a.safetensors", struct.pack("<Q", 100_000_001), 100_000_100, b" ")


def test_axes(tmp_path):
    header = json.dumps({"a": {"dtype": "U8", "shape": [1] * 33, "data_offsets": [0, 1]}}).encode()
    with pytest.raises(InputError, match="more than 32 axes"):
        arrays(tmp_path, "a.safetensors", struct.pack("<Q", len(header)) + header + b"\0")


def test_a_zips_directory(tmp_path):
    size = torchzip.MAX_INDEX + 1
    with pytest.raises(InputError, match="more than 256 MiB"):
        arrays(tmp_path, "a.bin", b"PK", size, torchzip.END.pack(b"PK\x05\x06", 0, 0, 1, 1, size, 0, 0))


def test_a_large_pickle_does_not_buy_time_for_a_value_that_doubles(monkeypatch):
    padding = b"B" + struct.pack("<I", 1 << 20) + bytes(1 << 20) + b"0"
    walked = []
    monkeypatch.setattr(pickle_opcodes, "len", lambda value: walked.append(1) or len(value), raising=False)
    with pytest.raises(InputError, match="repeats more than 16 values"):
        unpickle.loads(b"\x80\x04" + padding + b"N\x85q\x00" + b"h\x00\x86q\x00" * 200 + b".", "a")
    assert 0 < len(walked) < 1000


@pytest.mark.parametrize(
    ("parse", "data", "limit"),
    [
        (json_object, b"[" * 100_000, "64 deep"),
        (yaml_document, b"[" * 100_000, "64 deep"),
        (yaml_document, b"- &a0 []\n" + b"".join(b"- &a%d [*a%d]\n" % (n + 1, n) for n in range(70)), "64 deep"),
        (yaml_document, b"#" * (5 << 20), "4 MiB"),
        (yaml_document, b"- &a [" + b"a," * 1000 + b"]\n" + b"- *a\n" * 1000, "1,000,000 values"),
    ],
    ids=["json depth", "yaml depth", "depth by aliases", "bytes", "values"],
)
def test_documents(parse, data, limit):
    with pytest.raises(InputError, match=limit):
        parse(data, "file")
