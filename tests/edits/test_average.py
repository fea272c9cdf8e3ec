import dataclasses

import pytest
import torch

import reshard
from reshard import InputError
from reshard.api.options import parse
from reshard.edits.average import averaged
from reshard.planner.plan import make_plan
from reshard.sources.open import SourceSpec
from tests.formats.trainers import saves
from tests.support import golden, peers, runs, tiny, weights
from tests.support.tokenizer import save_tokenizer


def mean(folders, shares):
    states = [weights.load(folder) for folder in folders]
    return {
        key: sum(state[key].float() * (share / sum(shares)) for state, share in zip(states, shares, strict=True)).to(
            first.dtype
        )
        for key, first in states[0].items()
    }


@pytest.mark.parametrize("family", ["qwen2", "deepseek_v3", "gpt_oss"])
@pytest.mark.parametrize("to", ["hf", "megatron-legacy"])
def test_sources_in_any_format_give_torchs_bits(family, to, tmp_path):
    folders = [tiny.save(tmp_path / str(seed), family, seed) for seed in range(3)]
    reshard.convert(folders[0], tmp_path / "a", "megatron-legacy", tp=2, etp=1)
    reshard.convert(folders[2], tmp_path / "c", "megatron", pp=2)
    sources = [tmp_path / "a", folders[1], tmp_path / "c"]
    result = reshard.average(sources, tmp_path / "mean", to, weights="1,1,5")
    reshard.convert(tmp_path / "mean", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", mean(folders, [1, 1, 5]))
    assert result.verify["ok"] and reshard.plan(sources, to, weights=[1, 1, 5]).read_bytes == result.read_bytes
    assert reshard.average(sources, tmp_path / "mean", to, weights=[1, 1, 5]).write_bytes == 0
    with pytest.raises(InputError, match="--weights has changed"):
        reshard.average(sources, tmp_path / "mean", to)
    with pytest.raises(InputError, match="source 3, or one of its files"):
        reshard.average([*sources[:2], folders[2]], tmp_path / "mean", to, weights="1,1,5")


def test_a_quantised_source_and_one_with_its_own_adapter(tmp_path):
    case = golden.unpack("quantised/quant_ct_mxfp4", tmp_path)  # its values are exact in bf16
    reshard.average([case / "bf16", case / "quantised"], tmp_path / "a", "hf")
    weights.assert_same(tmp_path / "a", mean([case / "bf16", case / "hf"], [1, 1]))
    save = saves.unpack("verl_fsdp2_qwen3_lora", tmp_path)
    reshard.average([save.root / "base", save.source], tmp_path / "b", "hf")
    torch.testing.assert_close(weights.load(tmp_path / "b"), mean([save.root / "base", save.twin], [1, 1]))


def test_models_with_no_family_are_averaged_by_key(tmp_path):
    folders = [weights.edit_config(tiny.save(tmp_path / str(n), "deepseek_v3", n), model_type="acme") for n in (0, 1)]
    reshard.average(folders, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", mean(folders, [1, 1]))


def test_tables_of_whole_numbers_must_agree(tmp_path):
    first, second = (peers.unpack("bridge_deepseek_v4", tmp_path / name) for name in "ab")
    reshard.average([first / "hf", second / "torch_dist"], tmp_path / "out", "hf")
    peers.assert_same_values(tmp_path / "out", first / "hf")
    weights.edit(
        second / "hf", lambda tensors: next(t for t in tensors.values() if not t.is_floating_point())[0].add_(1)
    )
    with pytest.raises(InputError, match="holds whole numbers"):
        reshard.plan([first / "hf", second / "hf"], "hf")


@pytest.mark.parametrize("change", [{"hidden_size": 48}, {"num_hidden_layers": 3}, {"rms_norm_eps": 0.1}])
def test_another_architecture_is_refused(change, tmp_path):
    with pytest.raises(InputError, match="different architectures"):
        reshard.plan([tiny.save(tmp_path / "a", "llama"), tiny.save(tmp_path / "b", "llama", **change)], "hf")


def test_a_later_sources_tied_head_is_compared_too(tmp_path):
    first, second = (tiny.save(tmp_path / name, "qwen2") for name in "ab")
    weights.edit(second, lambda tensors: tensors.update({"lm_head.weight": -tensors["model.embed_tokens.weight"]}))
    with pytest.raises(InputError, match=r"'lm_head\.weight' in .*/b/model\.safetensors differs"):
        reshard.average([first, second], tmp_path / "out", "hf")


@pytest.mark.parametrize("shares", ["1", "1,x", "1,-1", "0,0", "1,nan"])
def test_other_weights_are_refused(shares):
    with pytest.raises(InputError, match="--weights"):
        reshard.average(["a", "b"], "c", "hf", weights=shares)


@pytest.mark.parametrize("count", [2, 12])
def test_memory_does_not_grow_with_the_sources(count, tmp_path):
    """gpt-oss keeps its experts transposed, so a band of one source's rows spans all of another's."""
    source = tiny.save(tmp_path / "hf", "gpt_oss", hidden_size=512, intermediate_size=1024, num_hidden_layers=1)
    reshard.convert(source, tmp_path / "mcore", "megatron")
    asked = parse(
        "average", [tmp_path / "mcore", source] * (count // 2), {"to": "megatron", "memory_per_worker": "16MiB"}
    )
    plan = make_plan(asked.source.open(), asked.target_format(), asked.request, asked.budget)
    assert max(batch.cost()[0] for unit in plan.units for batch in unit.batches(plan.budget)) < 2 * plan.budget.reads
    reshard.average([tmp_path / "mcore", source], tmp_path / "out", "hf", memory_per_worker="16MiB")
    weights.assert_same(tmp_path / "out", source)


def with_tokens(folder, *added):
    save_tokenizer(tiny.save(folder, "llama"), "w2", "", added)
    return folder


def test_tokenizers_that_disagree_are_refused_whichever_comes_first(tmp_path):
    base = with_tokens(tmp_path / "base")
    one = with_tokens(tmp_path / "one", "<tool>", "<think>")
    other = with_tokens(tmp_path / "other", "<think>", "<tool>")
    for sources in ([one, other], [base, one, other], [tiny.save(tmp_path / "bare", "llama"), one, other]):
        with pytest.raises(InputError, match="id 100 is '<tool>' in one and '<think>' in the other"):
            reshard.average(sources, tmp_path / "out", "hf")


def test_a_later_sources_added_tokens_are_not_lost_unasked(tmp_path):
    sources = [with_tokens(tmp_path / "base"), with_tokens(tmp_path / "tuned", "<tool>")]
    with pytest.raises(InputError, match=r"'<tool>'.*--accept added_tokens"):
        reshard.average(sources, tmp_path / "out", "hf")
    assert reshard.average(sources[::-1], tmp_path / "out", "hf").accepted == []


@pytest.mark.parametrize("reader", [{"model_type": "acme"}, {"auto_map": {"AutoModel": "modeling.LlamaModel"}}, {}])
def test_an_unknown_key_that_differs_is_a_gap_where_something_may_read_it(reader, tmp_path):
    sources = [weights.edit_config(tiny.save(tmp_path / str(n), "llama"), acme_gain=n, **reader) for n in (1, 2)]
    plan = reshard.plan(sources, "hf")
    assert [row["name"] for row in plan.differences] == (["acme_gain"] if reader else [])
    assert any("differ in 'acme_gain'" in warning for warning in plan.warnings) == (not reader)


def test_the_context_may_differ_unless_rope_is_computed_from_it(tmp_path):
    sources = [tiny.save(tmp_path / str(n), "llama", max_position_embeddings=n) for n in (64, 128)]
    assert not reshard.plan(sources, "hf").differences
    for source in sources:
        weights.edit_config(source, rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    with pytest.raises(InputError, match="max_positions"):
        reshard.plan(sources, "hf")


@pytest.mark.parametrize("to", ["hf", "megatron"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_setting_that_one_source_was_saved_with_must_be_accepted(order, to, tmp_path):
    reshard.convert(source := tiny.save(tmp_path / "hf", "llama"), tmp_path / "run", "megatron")
    sources = [source, runs.edit_args(tmp_path / "run", acme_gain=2.0)][::order]
    with pytest.raises(InputError, match="--accept acme_gain"):
        reshard.average(sources, tmp_path / "out", to)
    assert reshard.average(sources, tmp_path / "out", to, accept="acme_gain").accepted == ["acme_gain"]


def test_runs_with_other_mup_factors_are_refused(tmp_path):
    reshard.convert(source := tiny.save(tmp_path / "hf", "llama"), tmp_path / "run", "megatron")
    run = runs.edit_args(tmp_path / "run", use_mup=True, mup_embedding_mult=2.0)
    with pytest.raises(InputError, match="different architectures"):
        reshard.plan([source, run], "hf")


@pytest.mark.parametrize(
    "setting", [{"use_mup": True}, {"attn_logit_softcapping": 30.0}, {"window_size": (4, 0)}], ids=str
)
def test_runs_with_no_family_must_have_the_same_settings(setting, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    for name in ("a", "b"):
        reshard.convert(source, tmp_path / name, "megatron")
        runs.edit_args(tmp_path / name, rotary_interleaved=True, hidden_dropout=0.1 if name == "a" else 0.0)
    assert reshard.plan([tmp_path / "a", tmp_path / "b"], "megatron").family is None
    runs.edit_args(tmp_path / "b", **setting)
    with pytest.raises(reshard.InputError, match="different architectures"):
        reshard.plan([tmp_path / "a", tmp_path / "b"], "megatron")


def test_a_later_sources_warning_is_given_under_its_number_and_a_shared_one_once(tmp_path):
    source = SourceSpec(tiny.save(tmp_path, "llama")).open()
    first = dataclasses.replace(source, warnings=["Of both."])
    second = dataclasses.replace(source, warnings=["Of both.", "Of the second."])
    assert averaged([first, second], [1, 1]).warnings == ["Of both.", "Source 2: Of the second."]
