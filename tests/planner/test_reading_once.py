"""A conversion reads its source about once, to Megatron and back, even where it transposes every expert."""

import copy
import json

import pytest
import torch

import reshard
from reshard.api.options import parse
from reshard.planner.budget import Lanes
from reshard.planner.crossings import Crossings
from reshard.planner.plan import make_plan
from reshard.run.checks.following import Forecast
from reshard.run.checks.preview import Preview
from reshard.run.executor import LocalExecutor, Pool
from reshard.run.mover.worker import Setup
from reshard.sources.detect import open_checkpoint
from reshard.storage.local import LocalStore
from tests.support import tiny, weights
from tests.support.presets import PRESETS

MIB = 1 << 20
FORMATS = ["megatron", "megatron-legacy"]
MAVERICK = "llama-4-maverick"


def shortened(name, folder):
    """A preset at its real widths, with four layers, 16 experts at most, and so little vocabulary that they count."""
    config = copy.deepcopy(PRESETS[name])
    text = config.get("text_config", config)
    text |= {"num_hidden_layers": 4, "num_nextn_predict_layers": 0, "vocab_size": 1024}
    for key in text.keys() & {"n_routed_experts", "num_experts", "num_local_experts"}:
        text[key] = min(text[key], 16)
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def there_and_back(config, to, **options):
    """The plan from a config, and the plan from the files that it would write."""
    asked = parse("convert", config, {"to": to, **options})
    there = make_plan(asked.source.open_for_plan(), asked.target_format(), asked.request, asked.budget)
    written = open_checkpoint(Preview(Forecast(there, LocalStore(config.parent / "out")), there.target.entry_files))
    asked = parse("convert", config, {"to": "hf"})
    return there, make_plan(written, asked.target_format(), asked.request, asked.budget)


def times_read(plan):
    return plan.units.read_costs().bytes / sum(tensor.nbytes for tensor in plan.source.stored.values())


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_is_read_once_both_ways(name, to, tmp_path):
    options = {"loader": "bridge"} if name == "qwen3-next-80b" else {}
    for plan in there_and_back(shortened(name, tmp_path), to, **options):
        assert 1 <= times_read(plan) <= 1.05
        assert plan.peak_worker_bytes <= 512 * MIB
        assert plan.budget.lanes == (1 if name == MAVERICK else 2)


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("layout", [{"tp": 2}, {"tp": 8}, {"tp": 4, "etp": 1, "ep": 4, "pp": 2}])
def test_transposed_experts_are_read_once_at_any_layout(layout, to, tmp_path):
    for plan in there_and_back(shortened(MAVERICK, tmp_path), to, **layout):
        assert times_read(plan) <= 1.05


@pytest.mark.parametrize("to", FORMATS)
def test_they_are_read_again_if_their_parts_are_not_kept_together(to, tmp_path, monkeypatch):
    monkeypatch.setattr(Crossings, "crosses", lambda self, array: False)
    for plan in there_and_back(shortened(MAVERICK, tmp_path), to):
        assert times_read(plan) > 2


def test_a_worker_with_room_for_two_experts_keeps_both_lanes(tmp_path):
    there, _ = there_and_back(shortened(MAVERICK, tmp_path), "megatron", memory_per_worker="1GiB")
    assert there.budget.lanes == 2 and times_read(there) <= 1.05


@pytest.mark.slow
@pytest.mark.parametrize("to", FORMATS)
def test_a_real_run_reads_experts_that_are_larger_than_a_part_once(to, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_local_experts": 4, "num_experts_per_tok": 2}
    source = tiny.save(tmp_path / "hf", "gpt_oss", **sizes)
    stored = sum(tensor.nbytes for tensor in weights.load(source).values())
    small = {"memory_per_worker": "16MiB", "workers": 1}  # a part is 2 MiB, and an expert's gate and up are 4
    there = reshard.convert(source, tmp_path / "out", to, **small)
    back = reshard.convert(tmp_path / "out", tmp_path / "back", "hf", **small)
    assert max(there.read_bytes, back.read_bytes) <= 1.05 * stored
    weights.assert_same(tmp_path / "back", source)
    for path in weights.rank_files(tmp_path / "out").values():
        down = torch.load(path, weights_only=False)["model"]["decoder.layers.1.mlp.experts.linear_fc2.weight3"]
        assert torch.equal(down, weights.load(source)["model.layers.1.mlp.experts.down_proj"][3].T)


def test_a_pool_starts_again_for_a_plan_that_has_room_for_fewer_lanes():
    pool = Pool(lambda setup: LocalExecutor(setup, 1))
    two, one = Setup({}, 512 * MIB), Setup({}, 512 * MIB, most_lanes=Lanes.even(1))
    first = pool.start(two)
    second = pool.start(one)
    assert second is not first and pool.start(two) is second
    pool.close()
