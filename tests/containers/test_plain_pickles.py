"""Python's own unpickler gets only the pickles that it cannot be hurt by, and reads them as ours does."""

import pickle

import pytest

from reshard.containers import dcp, unpickle
from reshard.errors import InputError
from reshard.kernels import _native as native
from reshard.storage import open_store
from tests.support import golden

SHARED = [1]


@pytest.mark.parametrize(
    "data",
    [
        b"\x80\x02Nr\xff\xff\xff\x7f.",
        b"\x80\x02})" + b"\x85" * 100_000 + b"Ns.",
        b"\x80\x02})q\x00" + b"".join(b"h%c\x86q%c" % (n, n + 1) for n in range(60)) + b"Ns.",
        pickle.dumps([SHARED, SHARED]),
        b"\x80\x04\x95\x02\x00\x00\x00\x00\x00\x00\x00J\x01\x00\x00\x00.",
        b"\x80\x02X\xff\xff\xff\x7f.",
        b"\x80\x02\x82\x01.",
    ],
    ids=["memo", "deep", "doubling", "shared list", "across a frame", "long text", "extension"],
)
def test_what_could_hurt_it_is_not_plain(data):
    assert not native.is_plain_pickle(data)


def test_nothing_that_a_plain_pickle_names_is_called(tmp_path):
    data = b"\x80\x02cos\nmkdir\nX%b%b\x85R." % (len(path := bytes(tmp_path / "made")).to_bytes(4, "little"), path)
    assert native.is_plain_pickle(data)
    assert unpickle.qualname(unpickle.loads_instances(data, "it")) == "os.mkdir"
    assert not (tmp_path / "made").exists()
    with pytest.raises(InputError, match="damaged pickle"):
        unpickle.loads_instances(b"\x80\x02ctorch\nSize\nJ\xff\xff\xff\xff\x85\x85R.", "it")


@pytest.mark.parametrize("name", ["llama_tp2pp2", "v021_deepseek_v3_pp2ep2", "peer_bridge_gpt_oss"])
def test_both_read_a_real_index_alike(name, tmp_path, monkeypatch):
    store = open_store(next(golden.unpack(name, tmp_path).rglob(dcp.INDEX)).parent)
    with monkeypatch.context() as patch:
        patch.delattr(unpickle, "loads")
        fast = dcp.read_index(store, store.files())
    monkeypatch.setattr(unpickle, "loads_instances", unpickle.loads)
    assert fast == dcp.read_index(store, store.files())
