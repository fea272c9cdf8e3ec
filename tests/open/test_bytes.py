"""`open` gives the bytes that `convert --to hf` writes, whole and in slices, whatever the source and the options."""

import numpy as np
import pytest
import safetensors
import torch

import reshard
from reshard.api.choices import choices
from tests.engines import wide_twins
from tests.formats.trainers import saves
from tests.open.comparing import assert_as_converted, assert_as_exported, refusal_of_both, same_slice
from tests.support import any_type, golden, plain_model, tiny, weights
from tests.support.offline import ROOT


def archives(folder):
    return sorted(path.name.removesuffix(".tar.xz") for path in (golden.ARCHIVES / folder).glob("*.tar.xz"))


def assert_same_outcome(source, tmp_path, **options):
    """For a matrix in which some cases are refused."""
    try:
        reshard.convert(source, tmp_path / "export", "hf", **options)
    except reshard.InputError:
        refusal_of_both(source, tmp_path, **options)
        return False
    with reshard.open(source, **options) as model:
        assert_as_exported(model, tmp_path / "export")
    return True


@pytest.mark.parametrize("name", [*golden.NAMES, *(f"frontier/{name}" for name in archives("frontier"))])
@pytest.mark.sample("v021_qwen3_moe_tp2pp2ep2etp1", "qwen2_tied_tp2pp2", "peer_bridge_gpt_oss", "frontier/swift_llama4")
def test_megatrons_saves(name, tmp_path):
    root = golden.unpack(name, tmp_path)
    kinds = ["torch_dist", "legacy"]
    if name.startswith("frontier/"):  # their legacy/ holds the state dicts of some ranks, and is no checkpoint
        kinds.remove("legacy")
    runs = [root / kind for kind in kinds if (root / kind).exists()]
    assert runs
    for run in runs:
        if not assert_same_outcome(run, tmp_path / run.name, like=root / "hf"):
            differences = reshard.plan(run, "hf", like=root / "hf").differences
            assert_as_converted(run, tmp_path / run.name, like=root / "hf", accept=[one["name"] for one in differences])


@pytest.mark.parametrize("name", saves.NAMES)
@pytest.mark.sample("verl_hsdp_qwen3_tied", "zero3_qwen3_moe", "titan04_qwen3_moe")
def test_trainers_saves(name, tmp_path):
    save = saves.unpack(name, tmp_path)
    assert_as_converted(save.source, tmp_path, **save.options)


@pytest.mark.parametrize("name", ["nanotron_llama_tp2_interleaved", "nanotron_qwen2_tp2", "nanotron_qwen2moe_tp1"])
@pytest.mark.sample("nanotron_llama_tp2_interleaved")
def test_nanotrons_saves(name, tmp_path):
    root = golden.unpack(name, tmp_path)
    assert_as_converted(root / "nanotron", tmp_path, like=root / "hf")


def test_a_tower_with_dummy_heads(tmp_path):
    root = golden.unpack("internvit_25heads", tmp_path)
    assert_as_converted(root / "megatron_tp8", tmp_path, like=root / "hf")


def test_a_vector_that_is_stored_with_zeros_after_it(tmp_path):
    root = golden.unpack("frontier/remote/bridge_kimi_k3", tmp_path)
    assert_as_converted(root / "hf", tmp_path, slices=6)


def test_a_model_with_no_family(tmp_path):
    any_type.save(tmp_path / "model", "mamba")
    assert_as_converted(tmp_path / "model", tmp_path, dtype="fp16")


def test_arrays_of_any_shape_and_type(tmp_path):
    any_type.save(tmp_path / "model", "mamba")
    further = {}
    for number, shape in enumerate([(), (0,), (3, 0), (1, 5), (5, 1), (2, 1, 4), (4, 3, 1, 1), (2, 2, 3, 2, 3)]):
        for name in ("bfloat16", "float64", "int64", "bool"):
            further[f"buffer{number}.{name}"] = (1 + 50 * torch.rand(shape)).to(getattr(torch, name))
    weights.edit(tmp_path / "model", lambda tensors: tensors.update(further))
    assert_as_converted(tmp_path / "model", tmp_path, slices=4)


@pytest.mark.parametrize("how", ["keep", "bf16", "like"])
@pytest.mark.parametrize("name", [name for name in archives("quantised") if name.startswith("quant_")])
@pytest.mark.sample("quant_mxfp4_gpt_oss-keep", "quant_ct_int4-bf16", "quant_modelopt_nvfp4-like")
def test_quantised_releases(name, how, tmp_path):
    root = golden.unpack(f"quantised/{name}", tmp_path)
    if how == "like":
        options = {"dtype": how, "like": root / "quantised", "loader": "transformers"}
        assert_same_outcome(root / "bf16", tmp_path, **options)
    else:
        assert_as_converted(root / "quantised", tmp_path, dtype=how, loader="transformers")


@pytest.mark.parametrize("dtype", [dtype for dtype in choices("dtype") if dtype != "like"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.sample("qwen3_moe-fp8", "gpt_oss-mxfp4")
def test_each_dtype(family, dtype, tmp_path):
    reshard.convert(wide_twins.save(tmp_path / "model", family), tmp_path / "run", "megatron", tp=2, etp=1)
    is_made = assert_same_outcome(tmp_path / "run", tmp_path, dtype=dtype, loader="vllm")
    assert is_made or family == "gpt_oss"  # whose experts take only some


@pytest.mark.parametrize(
    "edit",
    [{"layers": [1]}, {"vocab_size": 350}, {"vocab_size": 290, "dtype": "fp32"}, {"set": {"rope_theta": 1e6}}],
    ids=["layers", "more tokens", "fewer tokens", "set"],
)
def test_edits(edit, tmp_path):
    assert_as_converted(tiny.save(tmp_path / "model", "llama"), tmp_path, **edit)


@pytest.mark.parametrize("adapter", ["adapter", "peft"])
@pytest.mark.parametrize("name", [name for name in golden.ADAPTED if "_lora_" in name])
@pytest.mark.sample("peer_swift_qwen3_moe_lora_tp2ep2-adapter")
def test_adapters(name, adapter, tmp_path):
    root = golden.unpack(name, tmp_path)
    assert_as_converted(root / "hf", tmp_path, adapter=root / adapter)


def test_parts_filled_from_another_model(tmp_path):
    base = wide_twins.save(tmp_path / "base", "glm4_moe", num_nextn_predict_layers=1)
    reshard.convert(base, tmp_path / "run", "megatron", mtp="drop")
    assert_as_converted(tmp_path / "run", tmp_path, fill_from=base)
    assert weights.load(tmp_path / "export").keys() == weights.load(base).keys()


def test_deepspeeds_universal_checkpoint(tmp_path):
    save = saves.unpack("zero2_qwen3_moe", tmp_path)
    reshard.convert(save.source, tmp_path / "universal", "deepspeed")
    assert_as_converted(tmp_path / "universal", tmp_path, like=save.twin)


def test_master_weights(tmp_path):
    root = golden.unpack("v021_llama_tp2dp2_optim_dp_reshardable", tmp_path)
    assert_as_converted(root / "torch_dist", tmp_path, like=root / "hf", from_master=True)


@pytest.mark.parametrize("dtype", ["keep", "fp8", "nvfp4"])
@pytest.mark.sample("fp8")
def test_tensors_that_take_many_batches(dtype, tmp_path):
    plain_model.save(tmp_path / "model", layers=1, hidden=1024, ffn=2048)
    options = {"dtype": dtype, "loader": "vllm", "memory_per_worker": "48MiB"}
    assert_as_converted(tmp_path / "model", tmp_path, slices=4, **options)


INDEXES = [
    *(0, -1, np.int64(1), torch.tensor(1), (0, 0, 0), (), ..., None, True, False),
    *np.s_[1:3, -2:, :-1, 2:2, 3:1, 0:99, ::2, 1::3],
    *(np.s_[..., 1:], np.s_[1, ..., 2], np.s_[:, 5:9, 3], np.s_[:, None, 2:7:2], np.s_[None, ..., None]),
    *([], [3, 1], [-1, 2, 2], np.s_[:, [7, 2]], np.s_[0, :, [1, 2]], np.s_[[1, 2], [4, 3]], np.s_[:, []]),
    *(torch.tensor([[1], [3]]), torch.tensor([True, False, True, False]), np.s_[torch.ones(4, 24, dtype=bool), 3:5]),
]


@pytest.fixture(scope="module")
def stacked(tmp_path_factory):
    """gpt-oss, whose experts are stacked, turned and interleaved, as safetensors and as reshard open it."""
    folder = tiny.save(tmp_path_factory.mktemp("model"), "gpt_oss")
    run = tmp_path_factory.mktemp("run")
    reshard.convert(folder, run, "megatron", tp=2, ep=2, etp=1)
    return folder / "model.safetensors", run, "model.layers.1.mlp.experts.gate_up_proj"


def test_every_kind_of_index(stacked):
    path, run, key = stacked
    with safetensors.safe_open(path, "pt") as written, reshard.open(run) as model, reshard.open(run, "np") as arrays:
        whole = arrays.get_tensor(key)
        for index in INDEXES:
            tensor = model.get_slice(key)[index]
            assert tensor.is_contiguous() and same_slice(tensor, written.get_slice(key)[index]), index
            array = arrays.get_slice(key)[index]
            wanted = whole[index.numpy() if isinstance(index, torch.Tensor) else index]
            assert isinstance(array, np.ndarray) and array.dtype.name == "bfloat16", index
            assert (array.shape, array.tobytes()) == (wanted.shape, wanted.tobytes()), index


@pytest.mark.parametrize("index", [4, -5, (0, 0, 0, 0), [1, 4], np.s_[::-1], np.s_[::0], 1.5], ids=str)
def test_an_index_that_safetensors_refuses(index, stacked):
    path, run, key = stacked
    with safetensors.safe_open(path, "pt") as written, pytest.raises((IndexError, ValueError, TypeError)):
        written.get_slice(key)[index]
    with reshard.open(run) as model, pytest.raises((IndexError, ValueError)):
        model.get_slice(key)[index]


def test_a_planted_difference_is_noticed(tmp_path):
    source = tiny.save(tmp_path / "model", "llama")
    reshard.convert(source, tmp_path / "export", "hf")
    weights.edit(tmp_path / "export", lambda tensors: tensors["lm_head.weight"][7, 3].neg_())
    with reshard.open(source) as model, pytest.raises(AssertionError):
        assert_as_exported(model, tmp_path / "export")


def test_the_manuals_example_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    reshard.convert(tiny.save(tmp_path / "model", "llama"), "mcore", "megatron", tp=2)
    section = (ROOT / "docs/python-api.md").read_text().partition("## Reading tensors")[2]
    exec(section.partition("```python")[2].partition("```")[0], {"reshard": reshard})
    assert "lm_head.weight torch.Size([301, 24])" in capsys.readouterr().out
