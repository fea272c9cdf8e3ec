"""Checkpoints that real Megatron writes export to their Hugging Face twin, bit for bit.

Megatron gets its weights from our output, so each test first checks that they give transformers' logits.
"""

import pytest
import torch
import transformers

import reshard
from tests.oracle.judge import TOLERANCE
from tests.oracle.reference import IDS, assert_same_bits

pytestmark = pytest.mark.slow


def seed(model, folder, **layout):
    reshard.convert(str(model.path), str(folder / "seed"), to="megatron", executor="local", **layout)
    return folder / "seed"


def export(source, **options):
    target = source.with_name(f"{source.name}-hf")
    reshard.convert(str(source), str(target), to="hf", executor="local", **options)
    return target


def request(path, form, singletons=False):
    return {"path": str(path), "form": form, "metadata": {"singleton_local_shards": singletons}}


def test_singleton_shards_and_a_bare_save(models, engine, tmp_path):
    model, layout = models("glm4_moe", mtp=1), {"tp": 2, "ep": 2}
    saves = [request(tmp_path / "singleton", "torch_dist", singletons=True), request(tmp_path / "bare", "bare")]
    assert engine.load(seed(model, tmp_path), model, layout, "te", {"moe_grouped_gemm": True}, saves) < TOLERANCE
    assert b"linear_fc1.weight_w" in (tmp_path / "singleton/iter_0000010/.metadata").read_bytes()
    for name in ("singleton", "bare"):
        assert_same_bits(export(tmp_path / name, like=str(model.path)), model.path)
    with pytest.raises(reshard.InputError, match="--like"):
        reshard.convert(str(tmp_path / "bare"), str(tmp_path / "refused"), to="hf", executor="local")


def test_grouped_mlp(models, plain, tmp_path):
    # With the experts as wide as the model, a missed transpose would keep its shape.
    model, layout = models("qwen3_moe", moe_intermediate_size=24), {"tp": 2, "ep": 2}
    forms = ("torch_dist", "ranks")
    saves = [request(tmp_path / form, form) for form in forms]
    config = {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}
    assert plain.load(seed(model, tmp_path), model, layout, "local", config, saves) < TOLERANCE
    assert b"experts.weight1" in next(tmp_path.glob("ranks/*/*/*.pt")).read_bytes()
    for form in forms:
        assert_same_bits(export(tmp_path / form, like=str(model.path)), model.path)


@pytest.mark.parametrize(
    ("family", "changes", "layout"),
    [
        ("llama", {"num_hidden_layers": 5}, {"pp": 4, "pipeline_layout": "Et|tt|tt|L"}),
        ("gpt_oss", {}, {"ep": 2}),
        ("deepseek_v3", {"mtp": 1}, {"tp": 2}),
    ],
)
def test_megatron_lms_saves_export_from_their_own_arguments(family, changes, layout, models, trainer, tmp_path):
    model = models(family, **changes)
    saves = {form: str(tmp_path / form) for form in ("torch_dist", "torch")}
    flags = reshard.args(str(seed(model, tmp_path, **layout))).flags
    assert trainer.start([*flags, "--save", saves["torch_dist"]], model, layout, saves) < TOLERANCE
    for form in saves:
        exported = export(tmp_path / form)
        assert_same_bits(exported, model.path, by_value=("self_attn.sinks",))
        rebuilt = transformers.AutoModelForCausalLM.from_pretrained(exported, dtype=torch.float32)
        assert (rebuilt(IDS).logits - model.expected["logits"]).abs().max() < TOLERANCE  # judges the written config
