"""Megatron to Megatron from the saved arguments alone. tests/search has real Megatron load many more."""

import pickle
import warnings

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.distributed import checkpoint as dcp

import reshard
from tests.formats.megatron.optimizer import saved
from tests.support import golden, peers, weights

DEFAULTS, SINKS, CENTRED = "megatron_gpt_defaults", "megatron_no_family", "layernorm_1p"
FORK = "decoder.layers.self_attention.wobble.weight"


def case(name, tmp_path):
    return golden.unpack(f"settings/{name}", tmp_path) / "ckpt"


def assert_same_tensors(found, wanted):
    """But for the rows that pad the vocabulary."""
    for key, tensor in wanted.items():
        rows = 120 if key.endswith(("word_embeddings.weight", "output_layer.weight")) else None
        assert torch.equal(found[key][:rows] if rows else found[key], tensor[:rows] if rows else tensor), key


def args_of(run):
    return vars(torch.load(saved.folder(run) / "common.pt", weights_only=False)["args"])


@pytest.mark.parametrize("name", [DEFAULTS, SINKS])
def test_every_command_takes_it(name, tmp_path):
    source, ranks, back = case(name, tmp_path), tmp_path / "ranks", tmp_path / "back"
    result = reshard.convert(source, ranks, "megatron-legacy", tp=2, layer_spec="local")
    assert (result.family, result.warnings) == (None, [])
    reshard.convert(ranks, back, "megatron", pp=2)
    assert_same_tensors(saved.tensors(back), saved.tensors(source))
    found = reshard.inspect(ranks)
    assert (found.family, found.complete, found.layers, found.vocab_size) == (None, True, 2, 120)
    padding = 8 * 32 * (1 + (name == SINKS))
    assert found.parameters == sum(tensor.numel() for tensor in saved.tensors(source).values()) - padding
    assert reshard.verify(source, ranks).ok and reshard.diff(ranks, back).ok
    assert reshard.verify(source, back).warnings == []
    assert ("LayerNorm" if name == DEFAULTS else "--quick-geglu") in reshard.args(ranks).flags
    assert not list(back.rglob("config.json"))


def test_the_arguments_and_the_run_config_change_only_in_their_layout(tmp_path):
    source = case(DEFAULTS, tmp_path)
    reshard.convert(source, tmp_path / "out", "megatron", tp=2, layer_spec="local")
    args = args_of(tmp_path / "out")
    assert (args["hidden_dropout"], args["vocab_size"], args["tensor_model_parallel_size"]) == (0.1, 120, 2)
    before, after = (
        yaml.safe_load((saved.folder(run) / "run_config.yaml").read_text())["model"]
        for run in (source, tmp_path / "out")
    )
    changed = {name for name, value in after["transformer"].items() if before["transformer"][name] != value}
    assert changed <= {"tensor_model_parallel_size", "expert_tensor_parallel_size", "moe_grouped_gemm"}
    assert (after["transformer"]["tensor_model_parallel_size"], after["vocab_size"]) == (2, 256)


def with_args(tmp_path, **args):
    source = tmp_path / "fork"
    reshard.convert(case(DEFAULTS, tmp_path), source, "megatron")
    common = torch.load(path := saved.folder(source) / "common.pt", weights_only=False)
    vars(common["args"]).update(args)
    torch.save(common, path)
    return source


def test_a_forks_own_settings_are_copied_whatever_their_names(tmp_path):
    own = {"parallel_attention": True, "wobble": {"layers": [0, 1], "gain": 0.5}}
    reshard.convert(with_args(tmp_path, **own), tmp_path / "out", "megatron", tp=2)
    found = args_of(tmp_path / "out")
    assert {name: found.get(name) for name in own} == own


def test_a_setting_that_cannot_be_copied_is_a_difference(tmp_path):
    source = with_args(tmp_path, wobble=torch.nn.Tanh)
    with pytest.raises(reshard.InputError, match="saved with 'wobble'"):
        reshard.convert(source, tmp_path / "out", "megatron")
    reshard.convert(source, tmp_path / "out", "megatron", accept=["wobble"])
    assert "wobble" not in args_of(tmp_path / "out")


def test_a_mup_power_that_overflows_is_refused(tmp_path):
    source = with_args(tmp_path, use_mup=True, mup_attn_scale_power=1e6)
    with pytest.raises(reshard.InputError, match=r"mup_attn_scale_power is 1000000\.0"):
        reshard.args(source)


def test_a_run_config_alone_describes_it(tmp_path):
    source = case(DEFAULTS, tmp_path)
    index = saved.index(source)
    del index.state_dict_metadata["common_state/shard_0_1"]
    index.storage_data = {item: place for item, place in index.storage_data.items() if "common" not in item.fqn}
    (saved.folder(source) / ".metadata").write_bytes(pickle.dumps(index))
    reshard.convert(source, tmp_path / "ranks", "megatron-legacy", tp=2)
    reshard.convert(tmp_path / "ranks", tmp_path / "back", "megatron")
    assert_same_tensors(saved.tensors(tmp_path / "back"), saved.tensors(source))
    assert {"LayerNorm", "learned_absolute"} <= {*reshard.args(tmp_path / "back").flags}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (DEFAULTS, "llama, differs in normalization='LayerNorm', position_embedding_type='learned_absolute', swiglu"),
        (SINKS, "the nearest, mixtral, differs in softmax_type"),
    ],
)
@pytest.mark.parametrize("to", ["hf", "nanotron"])
def test_an_export_names_the_settings_and_the_nearest_family(name, words, to, tmp_path):
    with pytest.raises(reshard.InputError, match=words):
        reshard.convert(case(name, tmp_path), tmp_path / "out", to)
    assert not (tmp_path / "out").exists()


def test_zero_centred_norms_stay_so_in_megatron_and_gain_one_in_an_export(tmp_path):
    source = case(CENTRED, tmp_path)
    reshard.convert(source, tmp_path / "out", "megatron", tp=2)
    assert_same_tensors(saved.tensors(tmp_path / "out"), saved.tensors(source))
    assert "--apply-layernorm-1p" in reshard.args(tmp_path / "out").flags
    stored = load_file(source.parent / "stored.safetensors")
    for number, run in enumerate((source, tmp_path / "out")):
        assert reshard.convert(run, tmp_path / f"hf{number}", "hf", dtype="fp32").family == "llama"
        found = weights.load(tmp_path / f"hf{number}")
        for ours, theirs in {
            "model.norm.weight": "decoder.final_layernorm.weight",
            "model.layers.1.input_layernorm.weight": "decoder.layers.1.input_layernorm.weight",
            "model.layers.0.post_attention_layernorm.weight": "decoder.layers.0.pre_mlp_layernorm.weight",
        }.items():
            assert torch.equal(found[ours], stored[theirs].float() + 1)
    result = reshard.verify(source, tmp_path / "hf0")
    assert (result.ok, result.warnings) == (True, [])


def forked(source, extra):
    """The checkpoint again, with more tensors. Each is given as its chunks' offsets and values."""
    folder, index = saved.folder(source), saved.index(source)
    for number, (key, (tensor, axis)) in enumerate(extra.items()):
        chunks, at = [], 0
        for part in tensor.chunk(2, axis) if tensor.ndim else [tensor]:
            offsets = torch.Size(at * (n == axis) for n in range(tensor.ndim))
            torch.save(part.clone(), path := folder / f"fork{number}_{at}.distcp")
            place = dcp.filesystem._StorageInfo(path.name, 0, path.stat().st_size)
            index.storage_data[dcp.metadata.MetadataIndex(key, offsets)] = place
            chunks.append(dcp.ChunkStorageMetadata(offsets, part.shape))
            at += part.shape[axis] if tensor.ndim else 0
        properties = dcp.metadata.TensorProperties(tensor.dtype)
        index.state_dict_metadata[key] = dcp.TensorStorageMetadata(properties, tensor.shape, chunks)
    with warnings.catch_warnings(action="ignore"):
        (folder / ".metadata").write_bytes(pickle.dumps(index))
    return source


EXTRA = {
    FORK: (torch.arange(2 * 6 * 4.0).view(2, 6, 4), 2),
    "decoder.layers.mlp.wobble": (torch.arange(2 * 6 * 4 * 3).view(2, 6, 4, 3).int(), 1),
    "lab.gain": (torch.arange(10.0).bfloat16(), 0),
    "lab.step": (torch.tensor(7), 0),
}


@pytest.mark.parametrize("name", [DEFAULTS, CENTRED])
def test_a_tensor_that_no_block_knows_is_carried_and_listed(name, tmp_path):
    source = forked(case(name, tmp_path), EXTRA)
    result = reshard.convert(source, tmp_path / "out", "megatron", tp=2, dtype="fp16")
    assert all(repr(key) in " ".join(result.warnings) for key in EXTRA)
    found = saved.tensors(tmp_path / "out")
    assert all(found[key].dtype == t.dtype and torch.equal(found[key], t) for key, (t, _) in EXTRA.items())
    assert reshard.verify(source, tmp_path / "out").ok
    assert reshard.diff(case(name, tmp_path / "plain"), source).only_in_b == sorted(EXTRA)
    with pytest.raises(reshard.InputError, match=r"wobble.*nothing shows how TP cuts it"):
        reshard.convert(source, tmp_path / "ranks", "megatron-legacy")
    with pytest.raises(reshard.InputError, match="needs stacked keys"):
        reshard.convert(source, tmp_path / "layered", "megatron", key_scheme="per-layer")


def test_a_changed_or_misshapen_unknown_tensor_fails_verification(tmp_path):
    values = EXTRA[FORK][0]
    a, b, c = (
        forked(case(DEFAULTS, tmp_path / str(number)), {FORK: (tensor, 0)})
        for number, tensor in enumerate((values, values.flip(1), values.view(6, 2, 4)))
    )
    assert [reshard.verify(a, other).first_mismatch["kind"] for other in (b, c)] == ["values", "shape"]


def test_a_known_tensor_of_a_layer_that_the_model_lacks_is_refused(tmp_path):
    source = forked(case(DEFAULTS, tmp_path), {"decoder.layers.7.mlp.linear_fc2.bias": (torch.ones(32), 0)})
    with pytest.raises(reshard.InputError, match=r"layers\.7\.mlp"):
        reshard.inspect(source)


def test_gate_and_up_rows_that_an_older_release_interleaved_are_not_cut_again(tmp_path):
    source = tmp_path / "old"
    reshard.convert(case(SINKS, tmp_path), source, "megatron", layer_spec="te")
    common = torch.load(path := saved.folder(source) / "common.pt", weights_only=False)
    common["args"].moe_mlp_glu_interleave_size = 4
    torch.save(common, path)
    assert reshard.convert(source, tmp_path / "newest", "megatron", tp=2).verify["ok"]
    del common["args"].mamba_kernel_backend
    torch.save(common, path)
    assert reshard.convert(source, tmp_path / "same", "megatron", tp=2, etp=1, ep=2).verify["ok"]
    with pytest.raises(reshard.InputError, match=r"alternating blocks on each rank\. Keep --etp 1"):
        reshard.convert(source, tmp_path / "out", "megatron", tp=2)
    with pytest.raises(reshard.InputError, match="the run's --layer-spec"):  # which would take them for two halves
        reshard.convert(source, tmp_path / "out", "megatron", layer_spec="local")


def test_one_is_not_added_where_a_norm_may_not_follow_the_switch(tmp_path):
    """Megatron adds one to the indexer's norm too, which an export would have left as it is."""
    reshard.convert(peers.unpack("swift_deepseek_v32", tmp_path) / "hf", tmp_path / "run", "megatron")
    common = torch.load(path := saved.folder(tmp_path / "run") / "common.pt", weights_only=False)
    common["args"].apply_layernorm_1p = True
    torch.save(common, path)
    with pytest.raises(reshard.InputError, match="apply_layernorm_1p"):
        reshard.convert(tmp_path / "run", tmp_path / "out", "hf")


def test_an_unknown_tensor_keeps_the_state_that_is_stored_under_its_key(tmp_path):
    source = golden.unpack("v021_llama_tp2dp2_optim_fully_reshardable", tmp_path) / "torch_dist"
    values = EXTRA[FORK][0]
    roles = enumerate(("param", "exp_avg", "exp_avg_sq"))
    extra = {f"optimizer.state.{role}.{FORK}": (values + n, 1) for n, role in roles} | {FORK: (values.bfloat16(), 2)}
    reshard.convert(forked(source, extra | {"lab.step": EXTRA["lab.step"]}), tmp_path / "out", "megatron", pp=2)
    found = saved.tensors(tmp_path / "out")
    assert [key for key, (tensor, _) in extra.items() if not torch.equal(found[key], tensor)] == []
