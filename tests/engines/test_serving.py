"""Real vLLM finds the plug-in by its entry point, starts from a training checkpoint, and moves to another step."""

import functools
import math
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import reshard
from tests.engines import reference
from tests.engines.judge import EngineError
from tests.engines.serving import TRANSFER, starting_from, trained
from tests.support import weights

LOGITS = ["logits", reference.PROMPT]
DIGESTS = ["digests"]
READS = ["reads"]
LAYOUTS = {"megatron": {"tp": 2, "ep": 2, "etp": 1}, "megatron-legacy": {"pp": 2, "ep": 2}, "verl": {"world_size": 3}}
PARALLEL = {
    "tp1": {},
    "tp2": {"tensor_parallel_size": 2},
    "ep2": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "pp2": {"pipeline_parallel_size": 2},
}
WIDE = {
    "head_dim": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 256,
}  # FP8 at TP 2
LATE = "model.layers.1.self_attn.k_proj.weight"


class Step(NamedTuple):
    run: Path
    export: Path  # in the served model's form
    logits: torch.Tensor  # transformers', on the export's values


@pytest.fixture(scope="module")
def served(wide, tmp_path_factory):
    """served(dtype) is a published model, whose own weights are those of no step."""

    @functools.cache
    def make(dtype="keep"):
        folder = tmp_path_factory.mktemp("served")
        reshard.convert(wide("qwen3_moe", **WIDE), folder, "hf", dtype=dtype, loader="vllm")
        return folder

    return make


@pytest.fixture(scope="module")
def step(wide, served, tmp_path_factory):
    @functools.cache
    def make(number, to="megatron", dtype="keep"):
        root = tmp_path_factory.mktemp("step")
        reshard.convert(trained(wide("qwen3_moe", **WIDE), root / "hf", number), root / "run", to, **LAYOUTS[to])
        reshard.convert(root / "run", root / "export", "hf", like=served(dtype), dtype="like", loader="vllm")
        reshard.convert(root / "export", root / "values", "hf", dtype="fp32")
        return Step(root / "run", root / "export", reference.logits(root / "values"))

    return make


def assert_matches(found, wanted):
    assert not isinstance(found, str), found
    assert reference.error(torch.tensor(found), wanted) < 1e-3


@pytest.mark.parametrize("dtype", ["keep", "fp8"])
@pytest.mark.parametrize("parallel", ["tp1", "tp2"])
@pytest.mark.parametrize("store", ["disk", "bucket"])
@pytest.mark.parametrize("to", LAYOUTS)
@pytest.mark.sample("megatron-bucket-tp2-fp8", "megatron-legacy-disk-tp1-keep", "verl-disk-tp1-fp8")
def test_two_steps_give_their_exports_logits(to, store, parallel, dtype, vllm, served, step, request):
    first, second = (step(number, to, dtype) for number in (1, 2))
    sources = [first.run, second.run]
    options = {}
    if store == "bucket":
        bucket = request.getfixturevalue("bucket")
        sources = [bucket.upload(first.run, "first"), bucket.upload(second.run, "second")]
        options = {"src_options": bucket.options}  # which the update need not repeat
    look = [LOGITS, DIGESTS]
    steps = [*look, ["update", {"source": sources[1]}], *look]
    steps += [["reload", first.export], *look, ["reload", second.export], *look]  # by vLLM's own loader
    found = vllm.session(served(dtype), steps, **starting_from(sources[0], **options), **PARALLEL[parallel])
    assert found[2::3] == [None] * 3
    assert_matches(found[0], first.logits)
    assert_matches(found[3], second.logits)
    assert reference.error(first.logits, second.logits) > 0.1
    assert found[0:2] == found[6:8] and found[3:5] == found[9:11]


def stored_bytes(model, *endings):
    return sum(tensor.nbytes for key, tensor in weights.load(model).items() if key.endswith(endings))


def least_read(model, parallel, rank):
    """What a rank needs, where a matrix that it takes columns of is stored by rows and so is read whole."""
    whole = stored_bytes(model, "")
    if parallel == "pp2":
        tensors = weights.load(model)
        ends = [("model.embed_tokens.", "model.layers.0."), ("model.layers.1.", "model.norm.", "lm_head.")][rank]
        return sum(tensor.nbytes for key, tensor in tensors.items() if key.startswith(ends))
    halved = ["q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight"]
    halved += ["embed_tokens.weight", "lm_head.weight"]
    if parallel == "ep2":
        halved.append("down_proj.weight")
    return whole - stored_bytes(model, *halved) // 2


@pytest.mark.parametrize("parallel", ["tp2", "ep2", "pp2"])
@pytest.mark.sample("ep2")
def test_each_rank_reads_its_own_part_and_none_of_the_models_weights(parallel, vllm, served, step):
    first, second = (step(number, "megatron") for number in (1, 2))
    steps = [READS, LOGITS, ["update", {"source": second.export}], READS, LOGITS]
    found = vllm.session(served(), steps, **starting_from(first.export), **PARALLEL[parallel])
    assert_matches(found[1], first.logits)
    assert_matches(found[4], second.logits)
    own = served() / "model.safetensors"
    header = 8 + int.from_bytes(own.read_bytes()[:8], "little")
    for by_rank, source in ((found[0], first.export), (found[3], second.export)):
        assert len(by_rank) == 2
        for rank, reads in enumerate(by_rank):
            read = reads[str(source / "model.safetensors")]
            print(parallel, rank, f"{read / stored_bytes(source, ''):.3f} of the model")
            assert 0.97 < read / least_read(source, parallel, rank) < 1.03
            assert reads[str(own)] <= 3 * header


def test_a_quantised_config_alone_is_refused(vllm, served, step, tmp_path):
    first = step(1, "megatron", "fp8")
    name = tmp_path / "model"
    shutil.copytree(served("fp8"), name, ignore=shutil.ignore_patterns("*.safetensors"))
    with pytest.raises(EngineError, match="only the headers of its safetensors files say how"):
        vllm.session(name, [], **starting_from(first.run))


def test_a_config_alone_serves_a_plain_model(vllm, served, step, tmp_path):
    shutil.copy(served() / "config.json", tmp_path)
    (found,) = vllm.session(tmp_path, [LOGITS], **starting_from(step(1).run))
    assert_matches(found, step(1).logits)


@pytest.fixture(scope="module")
def wrong(wide, step, tmp_path_factory):
    """Updates that must be refused, by a part of the refusal."""
    root = tmp_path_factory.mktemp("wrong")
    lacking = weights.edit(shutil.copytree(step(2).export, root / "lacking"), lambda tensors: tensors.pop(LATE))
    other_rope = shutil.copytree(step(2).export, root / "rope")
    weights.edit_config(other_rope, rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    reshard.convert(wide("qwen3"), root / "dense", "megatron")
    reshard.convert(wide("qwen3_moe", **WIDE | {"moe_intermediate_size": 128}), root / "narrow", "verl", world_size=2)
    return {
        LATE: {"source": lacking},
        "rope_theta": {"source": other_rope},
        "is not this checkpoint's": {"source": root / "dense"},
        "moe_intermediate_size": {"source": root / "narrow"},
        "layers is 1, not 2": {"source": step(2).run, "layers": [0]},
        "vocab is": {"source": step(2).run, "vocab_size": 300},
        "nowhere": {"source": root / "nowhere"},
        "needs the checkpoint": {"path": step(2).run},
        "follows from vLLM's model": {"source": step(2).run, "dtype": "fp8"},
        "no option 'itertion'": {"source": step(2).run, "itertion": 1},
    }


@pytest.mark.parametrize("parallel", ["tp1", "tp2"])
@pytest.mark.sample("tp2")
def test_a_refused_update_changes_no_weight_on_any_rank(parallel, vllm, served, step, wrong):
    updates = dict(wrong)
    if parallel == "tp2":  # vLLM gives each rank its own item of a list
        updates["Rank 1 has failed"] = [{"source": step(2).run}, wrong["nowhere"]]
        updates["Not every rank has found the same files"] = [{"source": step(2).run}, {"source": step(1).run}]
    steps = [DIGESTS, *(["update", update] for update in updates.values()), DIGESTS, LOGITS]
    steps += [["update", {"source": step(2).run}], LOGITS]
    before, *refusals, after, old, _, new = vllm.session(
        served(), steps, **starting_from(step(1).run), **PARALLEL[parallel]
    )
    assert [
        (words, refusal) for words, refusal in zip(updates, refusals, strict=True) if words not in str(refusal)
    ] == []
    assert after == before
    assert_matches(old, step(1).logits)
    assert_matches(new, step(2).logits)


@pytest.mark.parametrize("words", [LATE, "layers is 1, not 2"], ids=["a tensor", "a layer"])
@pytest.mark.sample("a layer")
def test_a_source_that_does_not_cover_the_model_stops_the_start(words, vllm, served, wrong):
    with pytest.raises(EngineError, match=words):
        vllm.session(served(), [], **starting_from(**wrong[words]))


@pytest.fixture(scope="module")
def diverged(step, tmp_path_factory):
    """NaN in the last layer, in rows that only the second of two ranks reads."""
    folder = shutil.copytree(step(2).export, tmp_path_factory.mktemp("diverged") / "hf")
    return weights.edit(folder, lambda tensors: tensors[LATE][-1, 0].fill_(math.nan))


@pytest.mark.parametrize(("parallel", "mode"), [("tp1", "direct"), ("tp1", "layerwise"), ("tp2", "direct")])
@pytest.mark.sample("tp1-layerwise", "tp2-direct")
def test_an_update_that_fails_half_way_stops_answers_until_one_succeeds(parallel, mode, vllm, served, step, diverged):
    failing = ["update", {"source": diverged}]
    steps = [["addresses"], failing, ["update"], ["update", {"source": step(2).run}], ["addresses"], LOGITS]
    steps += [failing, LOGITS]
    found = vllm.session(
        served(), steps, {"VLLM_RELOAD_MODE": mode}, **starting_from(step(1).run), **PARALLEL[parallel]
    )
    addresses, failure, empty_update, repair, addresses_after, repaired, _, answer = found
    assert "NaN or infinity in layers.1.attn.k" in failure and "failed half way" in failure
    assert "failed half way" in empty_update
    assert repair is None and addresses_after == addresses
    assert_matches(repaired, step(2).logits)
    assert "failed half way" in answer


def test_a_reload_keeps_to_the_latest_step(vllm, served, step):
    steps = [["update", {"source": step(2).run}], ["reload"], LOGITS, ["picked", LATE]]
    found = vllm.session(served(), steps, **starting_from(step(1).run))
    assert found[:2] == [None, None]
    assert_matches(found[2], step(2).logits)
    assert found[3] == weights.load(step(2).export)[LATE].tolist()


def test_a_server_that_started_as_usual_takes_a_step(vllm, served, step):
    steps = [["update", {"source": step(2, "megatron", "fp8").run}], LOGITS]
    _, found = vllm.session(served("fp8"), steps, **TRANSFER)
    assert_matches(found, step(2, "megatron", "fp8").logits)


def test_a_tied_model_whose_files_repeat_the_head(vllm, wide, tmp_path):
    """As Qwen3's small releases do. vLLM then builds a head of its own."""
    model = wide("qwen3", tie_word_embeddings=True)
    published = shutil.copytree(model, tmp_path / "published")
    weights.edit(published, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"]}))
    first, second = (trained(model, tmp_path / str(number), number) for number in (1, 2))
    found = vllm.session(published, [LOGITS, ["update", {"source": second}], LOGITS], **starting_from(first))
    assert_matches(found[0], reference.logits(first))
    assert_matches(found[2], reference.logits(second))
