"""Rank files that are laid out alike are interpreted once, and no others are taken for them."""

import pytest
import torch

import reshard
from reshard.containers import unpickle
from reshard.formats.megatron.legacy import rank_files
from reshard.storage import open_store
from tests.support import plain_model


@pytest.fixture
def ranks(tmp_path):
    source = plain_model.save(tmp_path / "source", hidden=64, ffn=128, layers=2)
    reshard.convert(source, tmp_path / "out", "megatron-legacy", tp=4)
    return sorted((tmp_path / "out").rglob("model_optim_rng.pt"))


def read(ranks):
    store = open_store(ranks[0].parents[1])
    return rank_files.read_files(store, store.files()), store.files()


def test_equal_pickles_are_interpreted_once_and_each_file_keeps_its_own_arrays(ranks, monkeypatch):
    pickles = []
    real = unpickle.loads
    monkeypatch.setattr(unpickle, "loads", lambda data, name: pickles.append(name) or real(data, name))
    files, listing = read(ranks)
    assert len(pickles) == 2  # more is kept of the first file
    assert [file.numbers for file in files] == [(0,), (1,), (2,), (3,)]
    for file in files:
        places = {(blob.path, blob.version) for blob in file.chunks[0].values()}
        assert places == {(file.path, listing[file.path].version)}


def test_a_file_with_the_same_pickle_and_other_records_is_read_by_itself(ranks):
    one, other = b"data/2PK\x01\x02", b"data/3PK\x01\x02"  # in the directory
    runs = ranks[-1].read_bytes().split(one)
    assert len(runs) == 2
    ranks[-1].write_bytes(other.join(run.replace(other, one) for run in runs))
    with pytest.raises(reshard.InputError, match=r"mp_rank_03.* larger than its storage"):
        read(ranks)


def edit(path, change):
    state = torch.load(path, weights_only=False)
    change(state)
    torch.save(state, path)


def test_a_number_in_the_place_of_a_matrix_is_refused(ranks):
    key = "decoder.layers.0.self_attention.linear_proj.weight"
    edit(ranks[0], lambda state: state["model"].update({key: torch.tensor(1.0)}))
    with pytest.raises(reshard.InputError, match=r"linear_proj\.weight.*shape"):
        reshard.inspect(ranks[0].parents[2])


def test_the_weights_are_read_beside_an_empty_chain_of_optimizers(ranks):
    edit(ranks[0], lambda state: state.update(optimizer=[]))
    torch.save({}, ranks[0].with_name("distrib_optim.pt"))
    assert reshard.inspect(ranks[0].parents[2]).complete
