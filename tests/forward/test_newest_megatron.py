"""Every kind of model on the newest megatron-core, with real triton. The rest of this folder runs on the oldest."""

import json

import pytest
import torch

from reshard.errors import InputError
from reshard.forward.driver.data import parse
from reshard.forward.driver.evaluate import Settings, evaluate
from reshard.layout import Layout
from tests.forward.helpers import YARN, convert, edit, located, open_side, two_ranks
from tests.forward.installs import group_with, overlay
from tests.support import golden, tiny, tiny_vision

pytestmark = pytest.mark.slow
FORMATS = ("megatron", "megatron-legacy")
VARIANTS = {
    **{family: (family, {}) for family in tiny.FAMILIES},
    "qwen3_yarn": ("qwen3", {"rope_parameters": YARN}),
    "deepseek_v2_lite": ("deepseek_v2", {"q_lora_rank": None}),
    "deepseek_v3_yarn": ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
}


@pytest.fixture(scope="module")
def group(newest):
    return newest


def assert_alike(result, ranks=2):
    assert (located(result), result["world_size"]) == (None, ranks)
    assert result["whole_model"]["all"]["max_error"] < 1e-4
    assert result["versions"]["megatron-core"].startswith("0.21.")


@pytest.mark.parametrize(("number", "variant"), list(enumerate(VARIANTS)), ids=list(VARIANTS))
@pytest.mark.sample("llama", "qwen3", "qwen3_moe", "deepseek_v3", "qwen3_yarn")
def test_language_models(number, variant, run, tmp_path):
    family, changes = VARIANTS[variant]
    source = tiny.save(tmp_path / "hf", family, **changes)
    accept = [name for name in changes if name == "q_lora_rank"]
    assert_alike(
        run(source, convert(source, tmp_path / "out", FORMATS[number % 2], accept=accept, **two_ranks(family)))
    )


@pytest.mark.parametrize(("number", "family"), list(enumerate(tiny_vision.FAMILIES)))
def test_vision_models(number, family, run, tmp_path):
    """InternViT is the one with a QK norm."""
    source = tiny_vision.save(tmp_path / "hf", family)
    assert_alike(run(source, convert(source, tmp_path / "out", FORMATS[number % 2], tp=2)))


def test_a_classifier(run, tmp_path):
    root = golden.unpack("peer_swift_qwen3_seq_cls_tp2", tmp_path)
    assert_alike(run(root / "hf", open_side(root / "torch_dist", like=root / "hf")))


def test_qwen3_next_on_more_ranks_than_kv_heads(run, tmp_path):
    root = golden.unpack("frontier/bridge_qwen3_next", tmp_path)
    assert_alike(run(root / "hf", open_side(root / "torch_dist", like=root / "hf"), layout=Layout(tp=4)), 4)


def test_an_adapter(run, tmp_path):
    root = golden.unpack("peer_swift_qwen3_moe_lora_tp2ep2", tmp_path)
    base = open_side(root / "torch_dist", like=root / "hf", adapter=root / "adapter")
    assert located(run(base, root / "merged_hf")) is None


@pytest.mark.parametrize("to", FORMATS)
def test_a_pipeline_passes_and_a_fault_is_located(to, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "mixtral", num_hidden_layers=4)
    target = convert(source, tmp_path / "out", to, pp=2, vpp=2)
    assert_alike(run(source, target))
    edit(source, lambda tensors: tensors["model.layers.3.block_sparse_moe.experts.2.w3.weight"].neg_())
    assert located(run(source, target, "bf16")) == (3, "expert", 2)


def test_eval(group, tmp_path):
    ids = torch.arange(5, 45)[None]
    with torch.no_grad():
        want = float(tiny.build("mixtral")(ids, labels=ids).loss)
    side = open_side(convert(tiny.save(tmp_path / "hf", "mixtral"), tmp_path / "out", tp=2, pp=2, ep=2, etp=1))
    documents = parse(json.dumps({"input_ids": ids[0].tolist()}).encode(), "data.jsonl")
    assert evaluate(group, side, documents, Settings(side.layout), print).loss == pytest.approx(want, abs=1e-4)


def test_triton_is_named_when_it_is_missing(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['triton'] = None\n")
    source = tiny.save(tmp_path / "hf", "llama")
    with (
        group_with(tmp_path, overlay("megatron-newest")) as ranks,
        pytest.raises(InputError, match=r"needs triton\. Run `pip install 'reshard\[verify\]'`"),
    ):
        run(source, source, on=ranks)
