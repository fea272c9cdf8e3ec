"""With ranks to spare, teams replay different layers at once, and no trace passes through the driver."""

import pickle

import pytest

from reshard.forward.driver import sizing
from tests.forward.helpers import Limited, convert, edit, located
from tests.support import tiny

pytestmark = pytest.mark.slow


class Watched(Limited):
    def __init__(self, group):
        super().__init__(group, idle=4)
        self.replayed, self.largest = {}, 0

    def run(self, calls):
        answers = self._group.run(calls)
        for rank, (method, arguments) in calls.items():
            if method == "replay":
                self.replayed.setdefault(arguments[0], set()).add(rank)
            if method in ("trace", "replay", "compare_logits"):
                self.largest = max(self.largest, len(pickle.dumps((arguments, answers[rank]))))
        return answers


@pytest.mark.parametrize("layer", [None, 1, 2])
def test_each_team_takes_its_own_layers_and_finds_their_faults(layer, run, group, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "TEAM_BYTES", 1)
    source, other = (tiny.save(tmp_path / name, "qwen3_moe", num_hidden_layers=4) for name in "ab")
    if layer:
        edit(other, lambda tensors: tensors[f"model.layers.{layer}.mlp.experts.3.up_proj.weight"].neg_())
    watched = Watched(group)
    result = run(source, convert(other, tmp_path / "out", tp=2, ep=2, etp=1), on=watched, whole=not layer)
    assert located(result) == (layer and (layer, "expert", 3))
    assert (result["world_size"], result["target"]["teams"]) == (2, 2)
    assert layer or [watched.replayed[step] for step in range(4)] == [{2, 3}, {0, 1}] * 2
    assert watched.largest < 4096
