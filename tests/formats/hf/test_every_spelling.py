"""Every family, as transformers holds it and as it saves it. transformers writes each input, and judges each export."""

import peft
import pytest
import torch
import transformers

import reshard
from reshard.formats.peft.in_memory import SHOWN
from tests.formats.peft.bases import save
from tests.support import tiny, weights
from tests.support.trainers import save_verl

IDS = torch.arange(3, 23)[None]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def load(folder):
    has_tower = "vision_config" in weights.config(folder)
    auto = transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    for parameter in model.parameters():  # a product's rounding can depend on where in its file a weight is mapped
        parameter.data = parameter.data.clone()
    return model


def assert_exports(source, model, out):
    """The tensors are compared too, since text alone does not run a tower."""
    reshard.convert(source, out, "hf", loader="transformers")
    exported = load(out)
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert torch.equal(exported(IDS, use_cache=False).logits, model(IDS, use_cache=False).logits)


@pytest.mark.parametrize("family", sorted(SHOWN))
def test_its_state_dict_and_its_own_saves_convert(family, tmp_path):
    model = load(save(family, tmp_path))
    model.save_pretrained(tmp_path / "resaved")
    save_verl(tmp_path / "trained", model.state_dict(), model.config, shape=(2,))
    # A model that was never loaded undoes all of its family's renames as it saves, and not only those that it met.
    built = type(model)(model.config)
    built.load_state_dict(model.state_dict())
    built.save_pretrained(tmp_path / "built")
    for name in ("resaved", "trained", "built"):
        assert_exports(tmp_path / name, model, tmp_path / f"{name}-out")


def linear_modules(model):
    """All that PEFT can run. It fails on a subclass with a forward of its own, and refuses Mamba's output."""
    refused = ("lm_head", "mixer.out_proj")
    modules = model.named_modules()
    return [name for name, module in modules if type(module) is torch.nn.Linear and not name.endswith(refused)]


def assert_merges(base, targets, tmp_path, **settings):
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False, **settings)
    adapted = peft.get_peft_model(load(base), lora).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    logits = adapted(input_ids=IDS, use_cache=False).logits
    reshard.convert(base, tmp_path / "out", "hf", adapter=tmp_path / "adapter", dtype="fp32", loader="transformers")
    merged = load(tmp_path / "out")
    torch.testing.assert_close(merged.state_dict(), adapted.merge_and_unload().state_dict(), rtol=0, atol=1e-5)
    torch.testing.assert_close(merged(IDS, use_cache=False).logits, logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize("family", sorted(SHOWN))
def test_an_adapter_on_all_its_linear_modules_merges(family, tmp_path):
    base = save(family, tmp_path)
    assert_merges(base, linear_modules(load(base)), tmp_path)


@pytest.mark.parametrize("targets", [["k_proj"], ["q_proj", "v_proj"]])
def test_an_adapter_on_some_parts_of_an_array_that_transformers_splits(targets, tmp_path):
    base = save("kimi_k25", tmp_path)
    assert_merges(base, targets, tmp_path, rank_pattern={targets[0]: 3}, alpha_pattern={targets[-1]: 5})
    with pytest.raises(reshard.InputError, match="joins or splits"):
        reshard.convert(base, tmp_path / "alone", "peft", adapter=tmp_path / "adapter", loader="transformers")


def respell(folder, changes):
    def change(tensors):
        for key in list(tensors):
            old = next((old for old in changes if key.startswith(old)), None)
            if old is not None:
                tensors[changes[old] + key.removeprefix(old)] = tensors.pop(key)

    weights.edit(folder, change)


_TOWER_INSIDE = {"model.visual.": "model.language_model.visual."}
_THREE_TIMES = {"model.language_model.": "model.language_model.language_model.language_model."}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", _TOWER_INSIDE),  # transformers 5.5.3
        ("qwen3_5_moe", _TOWER_INSIDE | _THREE_TIMES),  # 5.5.0
        ("nemotron_h", {"backbone.embeddings.": "backbone.embedding."}),  # 5.5.3
        ("qwen3_vl", _TOWER_INSIDE | _THREE_TIMES),
        ("llama", {"model.layers.": "model.model.layers."}),
    ],
)
def test_misplaced_keys_get_the_releases_names(family, changes, tmp_path):
    source = save(family, tmp_path)
    model = load(source)
    released = weights.load(source).keys()
    respell(source, changes)
    assert weights.load(source).keys() != released
    assert_exports(source, model, tmp_path / "out")
    assert weights.load(tmp_path / "out").keys() == released


@pytest.mark.parametrize("rival", ["model.norm.weight", "language_model.norm.weight"])
def test_a_misplaced_key_with_a_rival_is_not_chosen(rival, tmp_path):
    source = tiny.save(tmp_path / "source", "llama")
    respell(source, {"model.norm.": "model.model.norm."})
    weights.edit(source, lambda tensors: tensors.update({rival: tensors["model.model.norm.weight"] + 1}))
    with pytest.raises(reshard.InputError, match=r"norm\.weight"):
        reshard.convert(source, tmp_path / "out", "megatron")
