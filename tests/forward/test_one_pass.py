"""The one pass gives the models' real logits, reads each byte once, and holds only the step that it is in."""

import os

import pytest
import torch
import transformers

import reshard
from reshard.forward.driver import walk
from reshard.forward.rank.loads import SLAB_ROWS
from reshard.forward.rank.prompts import make_prompt
from tests.forward.helpers import Limited, convert, edit, located, open_side
from tests.support import tiny, tiny_vision
from tests.support.round_trips import described, round_trips

pytestmark = pytest.mark.slow
VOCABULARY = 2 * SLAB_ROWS + 77
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256, "head_dim": 64, "num_experts": 8}


def fetched(proxy, prefix=""):
    reads = [request for request in proxy.requests if request.key.startswith(prefix) and "Range" in request.headers]
    ranges = [request.headers["Range"].removeprefix("bytes=").split("-") for request in reads]
    return sum(int(last) + 1 - int(first) for first, last in ranges)


def logits_of(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].double()


@pytest.mark.parametrize(("to", "layout"), [("megatron", {"tp": 2, "pp": 2}), ("megatron-legacy", {"ep": 2})])
def test_the_figures_are_those_of_the_two_models_own_logits(to, layout, run, tmp_path):
    source, other = (tiny.save(tmp_path / name, "qwen3_moe", vocab_size=VOCABULARY) for name in "ab")
    edit(other, lambda tensors: tensors["model.layers.0.self_attn.o_proj.weight"].mul_(1.5))
    result = run(source, convert(other, tmp_path / "out", to, **layout))
    assert [mismatch["module"] for mismatch in result["mismatches"]] == ["attention", "logits"]

    ids = make_prompt([open_side(source)], None).ids
    want, got = logits_of(source, ids), logits_of(other, ids)
    kl = torch.nn.functional.kl_div(got.log_softmax(1), want.log_softmax(1), log_target=True, reduction="batchmean")
    expected = {
        "tokens": len(ids),
        "mean_error": float((got - want).abs().mean()),
        "max_error": float((got - want).abs().max()),
        "relative_error": float(((got - want).norm(dim=1) / want.norm(dim=1)).square().mean().sqrt()),
        "kl": float(kl),
        "top1": float((got.argmax(1) == want.argmax(1)).double().mean()),
    }
    assert result["whole_model"]["all"] == pytest.approx(expected, rel=1e-3)
    assert 0 < expected["top1"] < 1


@pytest.mark.parametrize(("table", "module"), [("model.embed_tokens", "embedding"), ("lm_head", "output")])
@pytest.mark.parametrize(("to", "cpus"), [("megatron", 2), ("megatron-legacy", 1 / 8)])
def test_one_wrong_row_in_the_last_slab_is_named(table, module, to, cpus, run, group, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama", vocab_size=VOCABULARY)
    target = convert(source, tmp_path / "out", to, tp=2)
    edit(source, lambda tensors: tensors[f"{table}.weight"][VOCABULARY - 2].mul_(1.02))
    result = run(source, target, on=Limited(group, cpus=cpus))
    assert located(result) == (None, module, None)
    assert f"token {VOCABULARY - 2}." in result["first_mismatch"]["message"]


@pytest.mark.parametrize(
    ("to", "dtype", "backwards"),
    [("megatron", "fp32", False), ("megatron-legacy", "fp32", False), ("megatron", "bf16", True)],
)
def test_each_weight_is_fetched_once(to, dtype, backwards, run, bucket, proxy, tmp_path):
    """Not once for each EP rank, and not again for the noise or the logits."""
    source = tiny.save(tmp_path / "hf", "qwen3_moe", **WIDE)
    folders = {"hf": source, "out": convert(source, tmp_path / "out", to, ep=4)}
    sides = [open_side(bucket.upload(folder, name), src_options=proxy.options) for name, folder in folders.items()]
    proxy.reset()
    assert run(*(sides[::-1] if backwards else sides), dtype)["ok"]
    size = (source / "model.safetensors").stat().st_size
    for name in folders:
        assert 1 <= fetched(proxy, f"{name}/") / size < 1.15


def test_with_the_bytes_check_both_sides_are_read_twice_at_ep_8(bucket, proxy, tmp_path):
    source = tiny.save(tmp_path / "hf", "qwen3_moe", **WIDE)
    folders = {"hf": source, "out": convert(source, tmp_path / "out", ep=8)}
    urls = [bucket.upload(folder, name) for name, folder in folders.items()]
    result = reshard.verify(
        *urls, level="forward", executor="local", src_options=proxy.options, dst_options=proxy.options
    )
    assert (result.ok, result.world_size) == (True, 8)
    assert 2 <= fetched(proxy) / (2 * (source / "model.safetensors").stat().st_size) <= 2.3


def test_a_bucket_is_checked_in_few_round_trips(bucket, proxy, tmp_path):
    source = tiny.save(tmp_path / "hf", "qwen3_moe", num_hidden_layers=4, num_experts=8)
    urls = bucket.upload(source, "hf"), bucket.upload(convert(source, tmp_path / "out", ep=2), "out")
    options = {"src_options": proxy.options, "dst_options": proxy.options}
    with round_trips(proxy) as trips:
        assert reshard.verify(*urls, level="forward", executor="local", **options).ok
    assert len(trips) <= 60, described(trips)


def test_the_shelf_holds_only_the_steps_under_way(run, group, tmp_path, monkeypatch):
    source = tiny.save(tmp_path / "hf", "mixtral", num_hidden_layers=8)
    folder = group._folder.name
    before = set(os.listdir(folder))
    counts = []

    def shelved():
        return [name for name in set(os.listdir(folder)) - before if name.startswith("tmp")]

    walk_on = walk.Walk.run
    monkeypatch.setattr(walk.Walk, "run", lambda self, _: walk_on(self, lambda *_: counts.append(len(shelved()))))
    assert run(source, convert(source, tmp_path / "out"), "bf16")["ok"]
    assert (max(counts), shelved()) == (5, [])


def test_a_reference_with_a_tower_measures_its_noise_on_the_ranks_of_each_step(run, tmp_path):
    """Megatron's loader judges the tower's index on all ranks at once, and only the first stage runs the tower."""
    source = tiny_vision.save(tmp_path / "hf", "qwen3_vl")
    assert located(run(convert(source, tmp_path / "out", pp=2), source, "bf16")) is None
