"""A family whose modules megatron-core lacks still runs where neither side is Megatron."""

import contextlib
import json

import pytest
import torch
import transformers

import reshard
from reshard.api import _forward
from reshard.errors import InputError
from reshard.forward.driver.data import Document
from reshard.forward.driver.evaluate import Settings, evaluate
from reshard.forward.rank.hf import lookups
from reshard.forward.rank.prompts import make_prompt
from tests.forward.helpers import convert, edit, located, open_side
from tests.forward.installs import group_with
from tests.support import peers, tiny, weights

pytestmark = pytest.mark.slow
TEXT_ONLY = ["olmoe", "minimax_m2", "mimo_v2_flash", "beam", "gemma3_text", "ernie4_5_moe", "exaone_moe"]
WITH_TOWERS = ["qwen4_exp", "qwen4_moe", "minimax_m3_vl", "muse_spark", "gemma4", "gemma4_31b", "step3p7"]
IDS = [5, 17, 3, 42, 8, 23, 11, 30, 9, 14, 27, 6]


@pytest.fixture(autouse=True)
def on_our_ranks(group, monkeypatch):
    monkeypatch.setattr(_forward, "LocalGroup", lambda device: contextlib.nullcontext(group))


def twin(family, folder):
    name = next(name for name in peers.NAMES if name.partition("_")[2] == family)
    return peers.unpack(name, folder) / "hf"


def loss_of(model, folder):
    data = folder / "data.jsonl"
    data.write_text(json.dumps({"input_ids": IDS}))
    return reshard.eval(model, data, executor="local").loss


@pytest.mark.parametrize("family", TEXT_ONLY + WITH_TOWERS)
@pytest.mark.sample("olmoe", "qwen4_exp")
def test_eval_gives_the_loss_of_transformers(family, tmp_path):
    source = twin(family, tmp_path)
    auto = transformers.AutoModelForImageTextToText if family in WITH_TOWERS else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(source, dtype=torch.float32, experts_implementation="eager")
    ids = torch.tensor([IDS])
    with torch.no_grad():
        wanted = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
    assert loss_of(source, tmp_path) == pytest.approx(float(wanted), abs=1e-4)


@pytest.mark.parametrize("family", TEXT_ONLY + WITH_TOWERS)
@pytest.mark.sample("olmoe", "gemma3_text")
def test_a_conversion_to_hugging_face_passes(family, tmp_path):
    done = reshard.convert(twin(family, tmp_path), tmp_path / "out", "hf", verify="forward", executor="local")
    forward = done.verify["forward"]
    assert forward["ok"]
    assert forward["whole_model"]["all"]["max_error"] < 1e-4


@pytest.mark.parametrize(
    ("family", "tensor", "place"),
    [
        ("olmoe", "layers.1.mlp.experts.2.up_proj.weight", (1, "expert", 2)),
        ("gemma3_text", "layers.1.post_attention_layernorm.weight", (1, "attention_output_norm", None)),
        ("gemma3_text", "layers.1.pre_feedforward_layernorm.weight", (1, "mlp_norm", None)),
        ("step3p7", "layers.1.self_attn.g_proj.weight", (1, "attention", None)),
        ("step3p7", "layers.2.moe.up_proj.weight", (2, "expert", 0)),
        ("step3p7", "layers.3.share_expert.up_proj.weight", (3, "shared_expert", None)),
        ("beam", "layers.0.post_feedforward_layernorm.weight", (0, "mlp_output_norm", None)),
    ],
)
def test_a_planted_fault_is_located(family, tensor, place, run, tmp_path):
    def roll(tensors):
        tensors[f"model.{tensor}"] = tensors[f"model.{tensor}"].roll(1, 0)

    damaged = edit(twin(family, tmp_path / "b"), roll)
    assert located(run(twin(family, tmp_path / "a"), damaged)) == place


@pytest.mark.parametrize(
    ("family", "tensor", "place"),
    [
        ("gemma4", "layers.1.experts.down_proj", (1, "expert", 0)),
        ("gemma4_31b", "layers.1.mlp.up_proj.weight", (1, "mlp", None)),
        ("gemma4", "layers.0.router.scale", (0, "router", None)),
        ("gemma4", "layers.0.router.per_expert_scale", (0, "routing", None)),
        ("gemma4", "layers.1.mlp.up_proj.weight", (1, "mlp", None)),
        ("gemma4", "layers.0.pre_feedforward_layernorm_2.weight", (0, "experts_norm", None)),
        ("gemma4", "layers.0.post_feedforward_layernorm_1.weight", (0, "dense_output_norm", None)),
        ("gemma4", "layers.0.post_feedforward_layernorm_2.weight", (0, "experts_output_norm", None)),
        ("minimax_m3_vl", "layers.1.self_attn.index_q_proj.weight", (1, "indexer_query", None)),
        ("minimax_m3_vl", "layers.1.self_attn.index_k_norm.weight", (1, "indexer_key", None)),
        ("minimax_m3_vl", "layers.1.block_sparse_moe.experts.2.w3.weight", (1, "expert", 2)),
        ("minimax_m3_vl", "layers.1.block_sparse_moe.shared_experts.up_proj.weight", (1, "shared_expert", None)),
        ("muse_spark", "layers.0.post_attention_residual_gate.gate", (0, "attention_residual", None)),
        ("muse_spark", "layers.1.post_feedforward_residual_gate.gate", (1, "residual", None)),
        ("muse_spark", "layers.1.mlp.experts.post_expert_norm.weight", (1, "expert", 0)),
        ("muse_spark", "layers.1.mlp.pre_expert_proj.weight", (1, "mlp", None)),
        ("qwen4_exp", "ngram_embedding.shard_3.weight", (1, "ngram_embedding", None)),
        ("qwen4_exp", "layer_multipliers", (1, "ngram_embedding", None)),
        ("qwen4_exp", "layers.0.attn_hyper_connection.block_inject_weight.weight", (0, "attention_streams", None)),
        ("qwen4_exp", "layers.2.mlp_hyper_connection.input_mix_weight_up.weight", (2, "mlp_norm", None)),
        ("qwen4_exp", "layers.2.self_attn.indexer.k_layernorm.weight", (2, "indexer_key", None)),
        ("qwen4_moe", "layers.1.self_attn.indexer.k_layernorm.weight", (1, "indexer_key", None)),
        ("qwen4_exp", "hyper_connection_mixer.hc_norm.weight", (None, "final_norm", None)),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else value.rpartition(".")[0] or value,
)
def test_a_planted_fault_is_located_behind_a_tower(family, tensor, place, run, tmp_path):
    def roll(tensors):
        (key,) = [key for key in tensors if key.endswith(tensor) and "language_model" in key]
        tensors[key] = tensors[key].roll(1, 0)

    damaged = edit(twin(family, tmp_path / "b"), roll)
    assert located(run(twin(family, tmp_path / "a"), damaged)) == place


@pytest.mark.parametrize("family", WITH_TOWERS)
def test_the_layers_one_by_one_give_the_logits_of_transformers(family, run, tmp_path):
    """Both sides would share a mistake in how they are run, but it would change what another last norm does."""

    def roll(tensors):
        (key,) = [key for key in tensors if key.endswith(("model.norm.weight", "mixer.hc_norm.weight"))]
        tensors[key] = tensors[key].roll(1, 0)

    a = twin(family, tmp_path / "a")
    b = edit(twin(family, tmp_path / "b"), roll)
    ids = torch.tensor([make_prompt([open_side(a)], None).ids])
    with torch.no_grad():
        gaps = (peers.model(a)(ids).logits - peers.model(b)(ids).logits).abs()
    errors = run(a, b)["whole_model"]["all"]
    assert [errors["mean_error"], errors["max_error"]] == pytest.approx([gaps.mean().item(), gaps.max().item()], 1e-4)


@pytest.mark.parametrize("family", WITH_TOWERS)
@pytest.mark.sample("qwen4_exp")
def test_a_run_in_bf16_passes_and_lists_the_tower(family, run, tmp_path):
    source = twin(family, tmp_path)
    result = run(source, source, "bf16")
    assert (located(result), result["flags"]) == (None, [])
    assert any("tower" in note for note in result["unexercised"])


@pytest.mark.parametrize(("family", "key"), [("qwen4_exp", "indexer_budget"), ("minimax_m3_vl", "index_topk_blocks")])
def test_an_indexer_that_chooses_the_whole_prompt_is_listed_and_one_that_differs_fails(family, key, run, tmp_path):
    wide = twin(family, tmp_path / "b")
    weights.edit_config(wide, text_config=weights.config(wide)["text_config"] | {key: 2048})
    narrow = twin(family, tmp_path / "a")
    assert not any("indexer" in note for note in run(narrow, narrow)["unexercised"])
    result = run(narrow, wide)
    assert located(result)[1] == "attention"
    assert any("indexer" in note for note in result["unexercised"])


def cut_table(folder, parts):
    """Store Qwen4's n-gram table in so many shards, or with none as one tensor."""

    def cut(tensors):
        shards = sorted(key for key in tensors if ".shard_" in key)
        table = torch.cat([tensors.pop(key) for key in shards])
        stem = shards[0].removesuffix("shard_0.weight")
        if not parts:
            tensors[f"{stem}weight"] = table
            return
        tensors.update({f"{stem}shard_{number}.weight": rows for number, rows in enumerate(table.chunk(parts))})

    text = weights.config(folder)["text_config"]
    weights.edit_config(folder, text_config=text | {"split_ngram_parts": parts or 1})
    return edit(folder, cut)


@pytest.mark.parametrize("parts", [0, 7])
def test_the_same_ngrams_in_other_shards_pass(parts, run, tmp_path):
    result = run(twin("qwen4_exp", tmp_path / "a"), cut_table(twin("qwen4_exp", tmp_path / "b"), parts))
    assert (located(result), result["whole_model"]["all"]["max_error"]) == (None, 0)
    assert any("n-gram tables" in note for note in result["unexercised"])


def test_a_table_inside_a_layer_fetches_only_the_rows_that_are_looked_up():
    layers = torch.nn.ModuleList([torch.nn.ModuleDict({"table": torch.nn.Embedding(1 << 40, 1, device="meta")})])
    loads = []

    def fetch(load):
        loads.append(load)
        return {load.names[0]: torch.tensor(load.picked)[:, None]}

    ids = torch.tensor([[7, 1 << 39], [7, 3]])
    with lookups.on_demand(lookups.tables_in(layers), fetch):
        assert torch.equal(layers[0]["table"](ids)[..., 0], ids)
    assert [(load.names, load.picked) for load in loads] == [(("model.layers.0.table.weight",), (3, 7, 1 << 39))]


def test_a_cap_on_the_logits_that_differs_is_found(run, tmp_path):
    changed = twin("gemma4", tmp_path / "b")
    text = weights.config(changed)["text_config"]
    weights.edit_config(changed, text_config=text | {"final_logit_softcapping": 5.0})
    assert located(run(twin("gemma4", tmp_path / "a"), changed)) == (None, "output", None)


def test_eval_refuses_a_whole_model_that_lacks_a_tensor(group, tmp_path):
    source = twin("gemma4", tmp_path)
    side = open_side(source)
    edit(source, lambda tensors: tensors.pop("model.language_model.norm.weight"))
    with pytest.raises(InputError, match=r"does not load\. 'model.norm.weight' is missing"):
        evaluate(group, side, [Document("a test", ids=IDS)], Settings(side.layout), print)


@pytest.mark.parametrize(
    ("family", "tensor"),
    [("ernie4_5_moe", "model.mtp_emb_norm.0.weight"), ("mimo_v2_flash", "model.mtp.layers.0.enorm.weight")],
)
def test_an_mtp_layer_that_transformers_lacks_is_listed(family, tensor, run, tmp_path):
    source = edit(twin(family, tmp_path), lambda tensors: tensors.update({tensor: torch.ones(4)}))
    side = open_side(source, mtp="drop")
    result = run(side, side)
    assert result["ok"]
    assert "1 tensors of the MTP layers (reference)" in result["unexercised"]


def test_only_a_megatron_side_needs_megatron_core_installed(monkeypatch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("import sys\nsys.modules['megatron'] = None\n")
    source = tiny.save(tmp_path / "hf", "mixtral")
    ids = torch.tensor([IDS])
    with torch.no_grad():
        wanted = float(tiny.build("mixtral")(ids, labels=ids).loss)
    with group_with(tmp_path / "site") as ranks:
        monkeypatch.setattr(_forward, "LocalGroup", lambda device: contextlib.nullcontext(ranks))
        assert loss_of(source, tmp_path) == pytest.approx(wanted, abs=1e-4)
        forward = reshard.convert(source, tmp_path / "copy", "hf", verify="forward", executor="local").verify["forward"]
        assert (forward["ok"], sorted(forward["versions"])) == (True, ["torch", "transformers"])

        refusal = r"needs megatron-core\. Run `pip install 'reshard\[verify\]'`"
        with pytest.raises(InputError, match=refusal):
            reshard.convert(source, tmp_path / "out", "megatron", verify="forward", executor="local")
        assert not (tmp_path / "out").exists()
        with pytest.raises(InputError, match=refusal):
            loss_of(convert(source, tmp_path / "out"), tmp_path)
