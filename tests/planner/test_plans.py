"""What plans promise, at real sizes and in real runs. Only counts are held here; times are in benchmarks/."""

import json
import pickle
import subprocess
import sys
import zipfile

import pytest
import torch
import transformers

import reshard
from reshard.api.options import parse
from reshard.checkpoint.side_files import OTHER_QUANTISATION
from reshard.formats.megatron import params
from reshard.pieces import Piece
from reshard.planner import reads
from reshard.planner.budget import Budget
from reshard.planner.plan import make_plan
from reshard.planner.projection import Cluster, Store, project
from reshard.storage.local import LocalStore
from tests.support import plain_model, tiny, weights
from tests.support.presets import PRESETS

MIB = 1 << 20


def preset(tmp_path, name, **changes):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS[name] | changes))
    return tmp_path / "config.json"


@pytest.mark.slow
def test_deepseek_v3_has_the_counts_of_its_release(tmp_path):
    layout = {"pp": 16, "ep": 64, "first_stage_layers": 3, "last_stage_layers": 2}
    plan = reshard.plan(preset(tmp_path, "deepseek-v3"), "megatron", **layout)
    assert (plan.parameters, plan.tensors, plan.values) == (671_026_404_352, 46_183, 684_489_845_504)
    assert plan.read_bytes <= 1.05 * plan.source_bytes
    assert plan.peak_worker_bytes <= 512 * MIB
    assert [len(rank["layers"]) for rank in plan.ranks] == [3, *[4] * 14, 2]


@pytest.mark.slow
@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("deepseek-v3", {"ep": 64, "pp": 2}),
        ("deepseek-v3", {"tp": 8, "ep": 8}),
        ("kimi-k2", {"tp": 2, "etp": 1, "ep": 32}),
        ("qwen3-235b", {"tp": 8, "ep": 4}),
        ("glm-4.5", {"tp": 4, "etp": 2, "ep": 8}),
        ("gpt-oss-120b", {"tp": 2, "etp": 1, "ep": 8}),
        ("mixtral-8x22b", {"tp": 8, "ep": 2}),
        ("llama-3.1-405b", {"tp": 8, "pp": 2}),
    ],
)
def test_real_widths_are_read_once_in_large_requests(tmp_path, name, layout, to):
    config = preset(tmp_path, name, num_hidden_layers=4, num_nextn_predict_layers=0)
    plan = reshard.plan(config, to, **layout)
    assert plan.source_bytes <= plan.read_bytes <= 1.05 * plan.source_bytes
    assert plan.read_bytes / plan.read_requests >= 4 * MIB
    assert plan.peak_worker_bytes <= 512 * MIB


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_parameters_are_counted_as_transformers_counts_them(tmp_path, family):
    model = tiny.build(family)
    model.config.save_pretrained(tmp_path)
    assert reshard.plan(tmp_path, "megatron").parameters == transformers.PreTrainedModel.num_parameters(model)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """One 60 MB model in each format, with tensors larger than a unit."""
    folder = tmp_path_factory.mktemp("sources")
    sizes = {"hidden_size": 256, "vocab_size": 30011, "intermediate_size": 2048, "tie_word_embeddings": True}
    tiny.save(folder / "hf", "gpt_oss", num_local_experts=8, **sizes)
    for to in ("megatron", "megatron-legacy"):
        reshard.convert(folder / "hf", folder / to, to, tp=2, pp=2, ep=2, etp=1)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("source", ["hf", "megatron", "megatron-legacy"])
@pytest.mark.parametrize("to", ["hf", "megatron", "megatron-legacy"])
@pytest.mark.sample("hf-hf", "megatron-megatron", "megatron-legacy-megatron-legacy")
def test_a_real_run_matches_its_plan(sources, tmp_path, monkeypatch, source, to):
    options = {"memory_per_worker": "16MiB", **({} if to == "hf" else {"tp": 4, "pp": 2, "ep": 4, "etp": 1})}
    sizes, real = [], LocalStore.read_into

    def counted(self, path, offset, buffer, version=None):
        side_file = path.endswith("config.json")  # a job reads these to carry and to hash them, and counts neither
        sizes.extend([len(buffer)] * (self.url.startswith(str(sources)) and not side_file))
        real(self, path, offset, buffer, version)

    monkeypatch.setattr(LocalStore, "read_into", counted)
    plan = reshard.plan(sources / source, to, **options)
    headers = list(sizes)
    done = reshard.convert(sources / source, tmp_path / "out", to, **options)
    written = weights.contents(tmp_path / "out")
    assert plan.units > 10
    assert plan.read_bytes == done.read_bytes == sum(sizes) - 2 * sum(headers)
    assert plan.read_requests == len(sizes) - 2 * len(headers)
    assert plan.write_bytes == done.write_bytes == sum(map(len, written.values())) - len(written["reshard.json"])
    assert (plan.files, plan.requests) == (len(written), done.requests)
    for name, path in weights.rank_files(tmp_path / "out").items():
        assert zipfile.ZipFile(path).testzip() is None
        state = torch.load(path, weights_only=False)["model"]
        held = sum(value.numel() for key, value in state.items() if "_extra_state" not in key)
        assert held == plan.ranks[int(name.split("_")[3])]["parameters_per_rank"]
    reshard.convert(tmp_path / "out", tmp_path / "back", "hf", memory_per_worker="32MiB")
    weights.assert_same(tmp_path / "back", sources / "hf")


def test_rank_files_do_not_depend_on_memory_or_workers(sources, tmp_path):
    reshard.convert(
        sources / "hf", tmp_path, "megatron-legacy", tp=2, pp=2, ep=2, etp=1, memory_per_worker="16MiB", workers=3
    )
    assert weights.contents(tmp_path / "iter_0000001") == weights.contents(sources / "megatron-legacy/iter_0000001")


MEASURE = """
import resource, sys, reshard
reshard.convert(sys.argv[1], sys.argv[2], sys.argv[3], workers=1, memory_per_worker="128MiB", **eval(sys.argv[4]))
assert "torch" not in sys.modules and "ray" not in sys.modules and "s3fs" not in sys.modules
print(next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1])
"""


@pytest.mark.slow
def test_ten_times_the_cap_with_a_tensor_above_it(tmp_path):
    import shutil

    plain_model.save(tmp_path / "0", hidden=1024, ffn=72_000, layers=3, filled=1000)
    assert (tmp_path / "0/model.safetensors").stat().st_size > 10 * 128 * MIB
    for step, (to, options) in enumerate(
        [("megatron-legacy", {"tp": 2}), ("megatron", {"tp": 4, "dtype": "bf16"}), ("hf", {})]
    ):
        words = [tmp_path / str(step), tmp_path / str(step + 1), to, repr(options)]
        run = subprocess.run([sys.executable, "-c", MEASURE, *words], capture_output=True, text=True, check=True)
        assert int(run.stdout) * 1024 <= 128 * MIB
        shutil.rmtree(tmp_path / str(step))
    shutil.rmtree(tmp_path / "3")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda pieces: pieces[:-1] or pieces, "would not be written exactly once"),
        (lambda pieces: [Piece(p.tensor.replace("mlp.up", "mlp.gate"), *p[1:]) for p in pieces], "each element of"),
    ],
)
def test_a_format_that_leaves_a_hole_is_stopped_before_any_write(tmp_path, monkeypatch, fault, message):
    real = params.Param.geometry
    monkeypatch.setattr(params.Param, "geometry", lambda *args: fault(real(*args)))
    with pytest.raises(reshard.InputError, match=message):
        reshard.convert(tiny.save(tmp_path / "hf", "llama"), tmp_path / "out", "megatron-legacy")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("source", ["hf", "megatron", "megatron-legacy"])
@pytest.mark.parametrize("to", ["hf", "megatron", "megatron-legacy"])
def test_units_that_are_costed_once_cost_the_same_and_a_node_derives_the_same(sources, source, to):
    options = {"memory_per_worker": "16MiB", "dtype": "fp32", **({} if to == "hf" else {"tp": 2, "ep": 2, "etp": 1})}
    asked = parse("convert", sources / source, options | {"to": to})
    units = make_plan(asked.source.open(), asked.target_format(), asked.request, asked.budget).units
    costs = [batch.cost() for unit in units for batch in unit.batches(asked.budget)]
    assert units.read_costs() == tuple(map(sum, zip(*costs, strict=True)))
    derived = pickle.loads(pickle.dumps(units))
    assert [(unit.outputs, unit.ops) for unit in derived] == [(unit.outputs, unit.ops) for unit in units]


def test_a_node_that_cuts_other_units_is_refused(sources, monkeypatch):
    asked = parse("convert", sources / "hf", {"to": "hf", "memory_per_worker": "16MiB"})
    sent = pickle.dumps(make_plan(asked.source.open(), asked.target_format(), asked.request, asked.budget).units)
    monkeypatch.setattr(Budget, "outputs", 1 << 20)
    with pytest.raises(reshard.InputError, match="same reshard on every node"):
        pickle.loads(sent)


def test_equal_layers_are_scheduled_once(tmp_path, monkeypatch):
    calls, real = [], reads.schedule
    monkeypatch.setattr(reads, "schedule", lambda *arguments: calls.append(None) or real(*arguments))
    plan = reshard.plan(preset(tmp_path, "deepseek-v3", num_hidden_layers=12), "megatron", ep=8)
    assert len(calls) < plan.units / 20


def test_a_plan_says_what_the_checks_read_and_need(tmp_path):
    config = preset(tmp_path, "qwen3-235b", num_hidden_layers=8)
    few, many = (reshard.plan(config, "megatron", tp=2, ep=4, verify="forward", nodes=n, node_cpus=8) for n in (2, 16))
    assert few.checks["bytes"]["read_bytes"] == pytest.approx(few.write_bytes, rel=0.001)
    forward = few.checks["forward"]
    assert forward["read_bytes"] == pytest.approx(few.source_bytes + few.write_bytes, rel=0.001)
    assert forward["layout"] == "TP2 x EP4"
    assert forward["ranks"] < many.checks["forward"]["ranks"] <= 128
    assert forward["seconds"] > many.checks["forward"]["seconds"]
    assert reshard.plan(config, "megatron", verify="none").checks == {}


def test_the_projection_falls_with_nodes_down_to_the_serial_share(tmp_path):
    config = preset(tmp_path, "mixtral-8x22b", num_hidden_layers=8)
    few, many, slow = (
        reshard.plan(config, "megatron", nodes=n, node_gbit=g).projection for n, g in ((1, 100), (64, 100), (1, 1))
    )
    assert many["serial_seconds"] <= many["seconds"] < few["seconds"] < slow["seconds"]
    assert slow["limit"] == "network"
    assert all(one["least_seconds"] < one["seconds"] < one["most_seconds"] for one in (few, many, slow))


@pytest.fixture(scope="module")
def projected(tmp_path_factory):
    """Projects eight layers of DeepSeek-V3, with its read-back, on cluster.yaml's movers."""
    config = preset(tmp_path_factory.mktemp("deepseek"), "deepseek-v3", num_hidden_layers=8)
    asked = parse("plan", config, {"to": "megatron", "ep": 8})
    plan = make_plan(asked.source.open_for_plan(), asked.target_format(), asked.request, asked.budget)
    costs = plan.costs(thorough=True)
    return lambda nodes, **stores: project(plan, costs, True, Cluster(nodes, 32, 50), **stores)


def test_the_network_bounds_the_shipped_nodes_until_a_new_prefix_does(projected):
    assert (projected(1)["limit"], projected(1)["worst_limit"]) == ("network", "connections")
    assert projected(1)["most_seconds"] < 1.25 * projected(1)["least_seconds"]  # and those only just
    assert (projected(64)["limit"], projected(64)["worst_limit"]) == ("network", "requests")


@pytest.mark.parametrize(
    "trait",
    [
        {"upload_rate": 10e6},
        {"read_seconds": 1},
        {"write_seconds": 5},
        {"reads_a_second": 100},
        {"writes_a_second": 100},
        {"straggling_share": 0.01, "straggling_seconds": 5},
    ],
)
def test_each_trait_of_a_store_slows_the_projection(trait, projected):
    assert projected(4, worst=Store(**trait))["most_seconds"] > projected(4, worst=Store())["most_seconds"] + 2


@pytest.mark.parametrize("key", ["vocab_size", "intermediate_size"])
def test_a_config_of_impossible_size_is_refused_before_it_is_planned(key, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["llama-3.1-405b"] | {key: 10**12}))
    with pytest.raises(reshard.InputError, match="more than 50"):
        reshard.plan(tmp_path / "config.json", "megatron")


def test_a_file_that_a_change_of_type_leaves_behind_is_listed(tmp_path):
    reshard.convert(plain_model.save(tmp_path / "plain", hidden=128, ffn=128), tmp_path / "fp8", "hf", dtype="fp8")
    (tmp_path / "fp8/hf_quant_config.json").write_text("{}")
    for dtype, dropped in (("keep", None), ("bf16", 1)):
        assert reshard.plan(tmp_path / "fp8", "hf", dtype=dtype).dropped.get(OTHER_QUANTISATION) == dropped
