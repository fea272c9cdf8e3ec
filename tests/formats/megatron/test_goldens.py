"""Checkpoints that Megatron and its neighbours wrote judge each direction by itself."""

import zipfile

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers

import reshard
from tests.support import golden, weights

LEGACY = {
    "llama_tp2pp2": {"tp": 2, "pp": 2, "layer_spec": "local"},
    "qwen2_tied_tp2pp2": {"tp": 2, "pp": 2, "layer_spec": "local"},
    "mixtral_tp2ep2": {"tp": 2, "ep": 2, "layer_spec": "local"},
    "qwen3_moe_pp2ep2": {"pp": 2, "ep": 2, "layer_spec": "local"},
    "v021_llama_tp2pp2vpp2": {"tp": 2, "pp": 2, "vpp": 2, "layer_spec": "local"},
    "v021_qwen3_tied_pp2_uneven": {"pp": 2, "first_stage_layers": 1, "layer_spec": "local"},
    "v021_qwen3_moe_tp2pp2ep2etp1": {"tp": 2, "pp": 2, "ep": 2, "etp": 1, "layer_spec": "local"},
    "te_llama_tp2pp2": {"tp": 2, "pp": 2},
    "te_qwen3_moe_grouped_tp2ep2": {"tp": 2, "ep": 2},
    "te_deepseek_v3_tp2pp2ep2": {"tp": 2, "pp": 2, "ep": 2},
}
DIST = golden.NAMES + golden.ADAPTED
TABLES = ("embedding.word_embeddings.weight", "output_layer.weight")
VOCAB = 301


@pytest.mark.parametrize(("name", "kind"), [(n, "torch_dist") for n in DIST] + [(n, "legacy") for n in LEGACY])
def test_exports_to_its_twin(tmp_path, name, kind):
    folder = golden.unpack(name, tmp_path)
    reshard.convert(folder / kind, tmp_path / "out", "hf", like=folder / "hf" if "swift" in name else None)
    found, twin = weights.load(tmp_path / "out"), weights.load(folder / "hf")
    for key in twin:
        if name.startswith("peer_bridge") and key.endswith(("e_score_correction_bias", "sinks")):
            twin[key] = twin[key].float()  # Megatron holds these in fp32
    weights.assert_same(found, twin)


@pytest.mark.parametrize("name", [name for name in DIST if "swift" not in name and "optim" not in name])
def test_a_config_made_from_saved_settings_gives_the_recorded_logits(tmp_path, name):
    folder = golden.unpack(name, tmp_path)
    reshard.convert(folder / "torch_dist", tmp_path / "out", "hf")
    expected = weights.load(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert model.config.model_type == weights.config(folder / "hf")["model_type"]
    with torch.no_grad():
        assert (model(expected["input_ids"]).logits - expected["logits"]).abs().max() < 1e-4


@pytest.mark.parametrize("name", LEGACY)
def test_rank_files_equal_megatrons(tmp_path, name):
    as_saved = {} if name.startswith("v021") else {"mtp_module": "transformer_layer"}
    folder = golden.unpack(name, tmp_path)
    reshard.convert(folder / "hf", tmp_path / "out", "megatron-legacy", **LEGACY[name], **as_saved)
    ours, theirs = weights.rank_files(tmp_path / "out"), weights.rank_files(folder / "legacy")
    assert ours.keys() == theirs.keys()
    for rank, path in ours.items():
        assert zipfile.ZipFile(path).testzip() is None
        found, wanted = torch.load(path, weights_only=False), weights.load_rank(theirs[rank])
        chunks = [key for key in wanted if key.startswith("model")]
        assert chunks == [key for key in found if key.startswith("model")]
        for chunk in chunks:
            assert found[chunk].keys() == wanted[chunk].keys()
            for key, value in wanted[chunk].items():
                if key in TABLES:
                    value[max(VOCAB - len(value) * int(rank[8:10]), 0) :] = 0
                assert "_extra_state" in key or weights.same_bits(found[chunk][key], value), (rank, key)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mixtral_tp2ep2", {"tp": 2, "ep": 2, "layer_spec": "local"}),
        ("deepseek_v3_tp2pp2ep2etp1", {"tp": 2, "layer_spec": "local"}),
        ("qwen2_moe_tp2ep2etp1", {"tp": 2, "layer_spec": "local"}),
        ("te_deepseek_v3_tp2pp2ep2", {"tp": 2, "layer_spec": "te"}),
        ("te_qwen3_moe_grouped_tp2ep2", {"tp": 2, "layer_spec": "te"}),
        ("peer_bridge_gpt_oss", {"vocab_multiple": 1, "layer_spec": "te"}),
        ("peer_bridge_glm4_moe", {"vocab_multiple": 1, "layer_spec": "te"}),
        ("peer_swift_qwen3_seq_cls_tp2", {"tp": 2, "vocab_multiple": 1, "layer_spec": "te", "loader": "swift"}),
    ],
)
def test_torch_dist_equals_megatrons(tmp_path, name, options):
    def tensors(run):
        path = next(run.glob("iter_*"))
        index = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        state = {key: torch.full(entry.size, torch.nan) for key, entry in index.items() if hasattr(entry, "size")}
        dcp.load(state, checkpoint_id=path, no_dist=True)
        return {key: value[:VOCAB] if key in TABLES else value for key, value in state.items()}

    folder = golden.unpack(name, tmp_path)
    reshard.convert(folder / "hf", tmp_path / "out", "megatron", **options)
    weights.assert_same(tensors(tmp_path / "out"), tensors(folder / "torch_dist"))


@pytest.mark.parametrize("name", LEGACY)
def test_inspect_gives_the_layout_that_was_saved(tmp_path, name):
    found = reshard.inspect(golden.unpack(name, tmp_path) / "legacy")
    assert LEGACY[name].items() <= (found.layout | found.details).items()
