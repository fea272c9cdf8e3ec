"""The GPU path on a pretend device, with and without Transformer Engine's modules. It shows no kernel and no NCCL."""

import functools
import json
import os
import pickle
import subprocess

import pytest
import torch
import yaml

from reshard.errors import InputError, StorageError
from reshard.forward import modules
from reshard.forward.driver import preflight, sizing
from reshard.forward.driver.data import parse
from reshard.forward.driver.evaluate import Settings, evaluate
from reshard.forward.modules.kinds import KINDS
from reshard.forward.rank.hf import model as hf
from reshard.layout import Layout
from tests.forward import block_kinds
from tests.forward.helpers import convert, edit, edit_rank, located, open_side, two_ranks, without_flag
from tests.forward.installs import overlay, pretend_gpus
from tests.forward.test_adapters import adapted, save_peft
from tests.support import golden, runs, tiny, tiny_vision, weights
from tests.support.offline import ROOT

pytestmark = pytest.mark.slow
GIB = 1 << 30
IDS = torch.arange(5, 45)[None]
DOCUMENTS = parse(json.dumps({"input_ids": IDS[0].tolist()}).encode(), "data.jsonl")


@pytest.fixture(scope="module")
def plain():
    with pretend_gpus(2) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def engine():
    with pretend_gpus(2, overlay("transformer-engine"), PRETEND_ENGINE="1") as ranks:
        yield ranks


@pytest.fixture(scope="module")
def newest():
    with pretend_gpus(2, overlay("transformer-engine-newest"), overlay("megatron-newest"), PRETEND_ENGINE="1") as ranks:
        yield ranks


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixtral")
    return tiny.save(folder / "hf", "mixtral"), convert(folder / "hf", folder / "out", tp=2, ep=2, etp=1)


def plant(group, *what):
    group.run(dict.fromkeys(range(group.start(4, 2)), ("plant", what)))


@pytest.mark.parametrize(
    ("ranks", "family", "to", "dtype", "spec"),
    [
        ("plain", "deepseek_v3", "megatron", "fp32", "local spec"),
        ("plain", "gpt_oss", "megatron-legacy", "bf16", "local spec"),
        ("engine", "mistral", "megatron-legacy", "fp32", "Transformer Engine spec"),
        ("engine", "deepseek_v3", "megatron-legacy", "fp32", "Transformer Engine spec with grouped GEMM"),
        ("engine", "gpt_oss", "megatron", "fp32", "Transformer Engine spec with grouped GEMM"),
        ("newest", "qwen3_moe", "megatron", "bf16", "Transformer Engine spec with grouped GEMM"),
        ("newest", "deepseek_v3", "megatron", "fp32", "Transformer Engine spec with grouped GEMM"),
    ],
)
@pytest.mark.sample(
    "plain-deepseek_v3-megatron-fp32-local spec",
    "engine-mistral-megatron-legacy-fp32-Transformer Engine spec",
    "newest-qwen3_moe-megatron-bf16-Transformer Engine spec with grouped GEMM",
)
def test_a_clean_conversion_passes(ranks, family, to, dtype, spec, run, request, tmp_path):
    source = tiny.save(tmp_path / "hf", family)
    target = convert(source, tmp_path / "out", to, **two_ranks(family))
    result = run(source, target, dtype, on=request.getfixturevalue(ranks))
    assert (located(result), result["device"], result["backend"], result["world_size"]) == (None, "gpu", "nccl", 2)
    assert result["target"]["spec"].startswith(spec)
    assert result["whole_model"]["all"]["max_error"] < (1e-4 if dtype == "fp32" else 0.5)


def test_the_stages_of_a_reference_measure_its_noise_in_turn(plain, run, tmp_path):
    """They choose the layer spec together, and a step has only one of them."""
    source = tiny.save(tmp_path / "hf", "llama")
    assert located(run(convert(source, tmp_path / "out", pp=2), source, "bf16", on=plain)) is None


@pytest.mark.parametrize(("ranks", "family"), [("plain", "qwen3_vl_moe"), ("engine", "internvl")])
def test_vision_models_pass_through_a_pipeline(ranks, family, run, request, tmp_path):
    source = tiny_vision.save(tmp_path / "hf", family)
    result = run(source, convert(source, tmp_path / "out", pp=2), on=request.getfixturevalue(ranks))
    assert (located(result), result["device"]) == (None, "gpu")
    assert result["whole_model"]["all"]["max_error"] < 1e-4


@pytest.mark.parametrize(("ranks", "form"), [("plain", "legacy"), ("engine", "legacy"), ("newest", "torch_dist")])
@pytest.mark.sample("newest-torch_dist")
def test_qwen3_next(ranks, form, run, request, tmp_path):
    root = golden.unpack("frontier/bridge_qwen3_next", tmp_path)
    result = run(root / "hf", open_side(root / form, like=root / "hf"), on=request.getfixturevalue(ranks))
    assert (located(result), result["device"], result["world_size"]) == (None, "gpu", 2)
    assert result["target"]["spec"].startswith("local" if ranks == "plain" else "Transformer Engine")
    assert result["whole_model"]["all"]["max_error"] < 1e-4


@pytest.mark.parametrize("ranks", ["plain", "engine", "newest"])
@pytest.mark.sample("newest")
def test_a_long_window_is_probed(ranks, run, request, tmp_path):
    source = tiny.save(tmp_path / "hf", "gpt_oss", sliding_window=32768)
    target = convert(source, tmp_path / "out", **two_ranks("gpt_oss"))
    group = request.getfixturevalue(ranks)
    assert located(run(source, target, "bf16", on=group)) is None
    weights.edit_config(source, sliding_window=32767)
    (mismatch,) = run(source, target, on=group)["mismatches"]
    assert (mismatch["layer"], mismatch["module"]) == (0, "attention_reach")


def test_fused_norms_are_listed_and_their_faults_show_in_the_next_module(engine, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    target = convert(source, tmp_path / "out")
    edit(source, lambda tensors: tensors["model.layers.1.input_layernorm.weight"].mul_(1.02))
    result = run(source, target, on=engine)
    assert located(result) == (1, "attention", None)
    assert [note.split()[0] for note in result["unexercised"]] == ["attention_norm", "mlp_norm"]


def test_a_checkpoint_for_the_local_spec_runs_beside_the_engine(engine, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    result = run(source, convert(source, tmp_path / "out", "megatron-legacy", layer_spec="local"), on=engine)
    assert (located(result), result["target"]["spec"], result["unexercised"]) == (None, "local spec", [])


def test_an_adapter_merges_into_a_down_projection_that_the_ranks_gather(engine, run, tmp_path):
    """Older releases cut it under Transformer Engine too."""
    base = tiny.save(tmp_path / "hf", "deepseek_v3")
    saved = convert(base, tmp_path / "out", "megatron-legacy", tp=2)

    def keep_own_rows(rank, model):
        for name, weight in model.items():
            if name.endswith("_down_proj.weight"):
                model[name] = weight.chunk(2)[rank].clone()

    for rank in range(2):
        edit_rank(saved, f"0{rank}", functools.partial(keep_own_rows, rank))
    adapter, merged = save_peft(tmp_path / "adapter", base, {"model.layers.0.self_attn.q_a_proj": 2.0})
    result = run(adapted(saved, adapter), merged, on=engine)
    assert (located(result), result["world_size"]) == (None, 2)


def drop_extra_state(target):
    path = runs.iteration(target) / ".metadata"
    index = pickle.loads(path.read_bytes())
    index.state_dict_metadata = {key: entry for key, entry in index.state_dict_metadata.items() if "_extra" not in key}
    index.storage_data = {item: place for item, place in index.storage_data.items() if "_extra" not in item.fqn}
    path.write_bytes(pickle.dumps(index))


SPECS = [("transformer_engine", "Transformer Engine spec"), ("local", "local spec")]


@pytest.mark.parametrize(("impl", "spec"), SPECS)
def test_a_save_that_drops_its_extra_state_runs_with_the_spec_that_saved_it(impl, spec, engine, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    target = convert(source, tmp_path / "out")
    drop_extra_state(target)
    assert located(run(source, target, on=engine)) == (None, "load", None)

    side = open_side(runs.edit_args(target, carried=True, ckpt_drop_redundant_extra_state=True, transformer_impl=impl))
    result = run(source, side, on=engine)
    assert (located(result), result["target"]["spec"]) == (None, spec)
    assert located(run(source, without_flag(side, "--ckpt-drop-redundant-extra-state"), on=engine))[1] == "load"


@pytest.mark.parametrize(("impl", "spec"), SPECS)
def test_megatron_bridge_says_in_its_run_config_that_it_drops_them(impl, spec, engine, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    target = convert(source, tmp_path / "out")
    drop_extra_state(target)
    torch.save({}, runs.iteration(target) / "common.pt")
    assert located(run(source, target, on=engine)) == (None, "load", None)

    path = runs.iteration(target) / "run_config.yaml"
    document = yaml.safe_load(path.read_text())
    document["model"]["transformer_impl"] = impl
    document["checkpoint"]["ckpt_drop_redundant_extra_state"] = True
    path.write_text(yaml.safe_dump(document))
    result = run(source, target, on=engine)
    assert (located(result), result["target"]["spec"]) == (None, spec)
    assert not any("extra_state" in note for note in result["unexercised"])


def test_eval(engine, mixtral):
    with torch.no_grad():
        want = float(tiny.build("mixtral")(IDS, labels=IDS).loss)
    for side in map(open_side, mixtral):
        result = evaluate(engine, side, DOCUMENTS, Settings(side.layout), print)
        assert (result.loss, result.device) == (pytest.approx(want, abs=1e-4), "gpu")


def test_too_few_gpus_for_the_layout_is_said_with_the_remedy(plain, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    result = run(source, convert(source, tmp_path / "out", tp=2, pp=2), on=plain)
    assert result["unexercised"] == ["the layout TP2 x PP2 (target); --device cpu may run it"]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("reference_left_on_the_host", "Expected all tensors to be on the same device"),
        ("numpy_of_a_gpu_tensor", "device type tensor to numpy"),
        ("collective_on_the_host", "No backend type associated with device type cpu"),
        ("every_rank_on_the_first_gpu", "cuda:0 belongs to another rank"),
        ("full_gpu", r"GPU \d of .* ran out of memory.*Tried to allocate 2.00 GiB.*--device cpu"),
    ],
)
def test_a_planted_device_mistake_fails(mistake, words, plain, mixtral, run):
    plant(plain, mistake)
    with pytest.raises(StorageError, match=words):
        run(*mixtral, on=plain)


def test_the_dry_run_builds_one_expert_of_a_layer_and_the_check_all(plain, mixtral, run):
    source, target = map(open_side, mixtral)
    plant(plain, "room_for_experts", 1)
    preflight.dry_run(plain, source, target, sizing.plan_pair(source, target, "fp32", plain.capacity()), print)
    with pytest.raises(InputError, match=r"[24] experts were built"):  # which stops the ranks, and so lifts the limit
        run(target, source, on=plain)


def test_memory_is_counted_on_the_gpu_and_on_the_host(plain, mixtral, run, request):
    request.addfinalizer(lambda: plant(plain, "free_memory", 70 * GIB, 8 * GIB))
    source, target = map(open_side, mixtral)
    plant(plain, "free_memory", 1000, 8 * GIB)
    pair = sizing.plan_pair(source, target, "fp32", plain.capacity())
    with pytest.raises(InputError, match=r"the GPU of .* has 0.0 GiB free\. Use --device cpu"):
        preflight.require_room(preflight.dry_run(plain, source, target, pair, print)[0], target, pair[1])

    plant(plain, "free_memory", 70 * GIB, 1000)
    assert run(source, source, on=plain)["whole_model"]["all"]["max_error"] == 0
    with pytest.raises(InputError, match=r"does not fit: it needs .* GiB on (?!the GPU)"):
        evaluate(plain, source, DOCUMENTS, Settings(Layout()), print)


def test_a_broken_transformer_engine_is_named_and_the_local_spec_runs(mixtral, run):
    """The bare wheel has no libraries. Each rank imports the frameworks after its fork, as on a real GPU."""
    source, target = map(open_side, mixtral)
    with pretend_gpus(1, overlay("transformer-engine"), PRETEND_COLD="1") as ranks:
        said = []
        preflight.dry_run(
            ranks, source, target, sizing.plan_pair(source, target, "fp32", ranks.capacity()), said.append
        )
        result = run(source, target, on=ranks)
    (warning,) = said
    assert warning.startswith("warning: Transformer Engine cannot be imported on")
    assert warning.removeprefix("warning: ") in result["summary"]
    assert (located(result), result["target"]["spec"]) == (None, "local spec")


def test_the_tests_for_a_real_gpu_have_every_kind_of_block(tmp_path):
    used = []
    compared = set()
    for family in block_kinds.FAMILIES:
        source, _ = block_kinds.convert(family, tmp_path / family, verify="none")
        used += modules.kinds_used(open_side(tmp_path / family / "out").megatron_args)
        for layer in hf.decoder(hf.build_empty(open_side(source), torch.float32)).layers:
            compared |= {kind.module for kind in modules.children(layer, "transformers").values()}
    assert [kind.title for kind in KINDS if kind.stand_ins and kind not in used] == []
    assert {kind.module for kind in KINDS if kind.transformers} == compared


def test_make_test_gpu_can_be_rehearsed_and_says_what_did_not_run():
    overlay("megatron-newest")
    command = ["make", "test-gpu", "PRETEND_GPUS=1", "ARGS=-k 'deepseek_v3-bf16 or two_gpus'"]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    for words in ("1 pretend", "[deepseek_v3-bf16] PASSED", "Not run: NCCL between ranks", "1 passed, 2 skipped"):
        assert words in printed


def test_make_test_gpu_fails_where_there_is_no_gpu():
    without = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(["make", "test-gpu"], cwd=ROOT, env=without, capture_output=True, text=True)
    assert done.returncode
    assert "sees no GPU, so nothing ran" in done.stderr
