"""With ranks to spare, both sides share out each layer, and no trace passes through the driver."""

import pickle

import pytest

from reshard.forward.driver import sizing
from tests.forward.helpers import Limited, convert, edit, located
from tests.support import tiny

pytestmark = pytest.mark.slow
LAYERS = 4


class Watched(Limited):
    def __init__(self, group):
        super().__init__(group, idle=4, machines=4)
        self.replayed, self.largest = {}, 0

    def run(self, calls):
        answers = self._group.run(calls)
        for rank, (method, arguments) in calls.items():
            if method == "replay":
                self.replayed.setdefault(arguments[0].step, set()).add(rank)
            if method in ("trace", "replay"):
                self.largest = max(self.largest, len(pickle.dumps((arguments, answers[rank]))))
        return answers


@pytest.fixture
def watched(group, monkeypatch):
    monkeypatch.setattr(sizing, "WORTH_BYTES", 1)
    return Watched(group)


@pytest.mark.parametrize(
    ("to", "layout", "expert"),
    [
        ("megatron", {"tp": 2, "ep": 2, "etp": 1}, None),
        ("megatron", {"tp": 2, "etp": 1}, 3),
        ("megatron-legacy", {"tp": 2, "etp": 2}, 0),
        ("megatron-legacy", {"pp": 2}, 1),
    ],
)
def test_teams_share_each_layers_experts_and_find_their_faults(to, layout, expert, run, watched, tmp_path):
    source, other = (tiny.save(tmp_path / name, "qwen3_moe", num_hidden_layers=LAYERS) for name in "ab")
    if expert is not None:
        edit(other, lambda tensors: tensors[f"model.layers.2.mlp.experts.{expert}.up_proj.weight"].neg_())
    result = run(source, convert(other, tmp_path / "out", to, **layout), on=watched)
    assert located(result) == (None if expert is None else (2, "expert", expert))
    assert (result["whole_model"]["all"]["max_error"] < 1e-4) == (expert is None)
    assert (result["reference"]["ranks"], result["world_size"], result["target"]["teams"]) == (4, 2, 2)
    assert {len(watched.replayed[step]) for step in range(LAYERS)} == {4 // layout.get("pp", 1)}
    assert watched.largest < 8192


def test_teams_take_dense_layers_in_turn(run, watched, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama", num_hidden_layers=LAYERS, vocab_size=9000)
    result = run(convert(source, tmp_path / "out", tp=2), source, "bf16", on=watched)
    assert (located(result), result["reference"]["teams"]) == (None, 2)
    assert [watched.replayed[step] for step in range(LAYERS)] == [{4}, {5}, {6}, {7}]
