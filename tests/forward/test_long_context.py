"""What only a long sequence would show: a RoPE scaling, a sliding window, a chunk. Each fault is beyond the prompt."""

import dataclasses

import numpy as np
import pytest

from reshard.forward.rank.compare import trace_errors
from reshard.forward.records import FarRows, Trace
from tests.forward.helpers import LLAMA3, convert, located, open_side
from tests.support import peers, tiny, weights

pytestmark = pytest.mark.slow
PLAIN = {"rope_type": "default", "rope_theta": 500000.0}
ORIGINAL = "original_max_position_embeddings"
# With no factor on the scores, so that the frequencies alone tell two of these apart.
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 32768, "attention_factor": 1.0}
LATENT_YARN = PLAIN | {"rope_type": "yarn", "factor": 40.0, ORIGINAL: 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
LONGROPE = PLAIN | {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 1.0}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 3.0}
LONG = {"max_position_embeddings": 131072}
FAR = (0, "attention_far", None)


def changed(path, **changes):
    """A Hugging Face side with other settings."""
    side = open_side(path)
    return dataclasses.replace(side, config={**side.config, **changes})


def for_bridge(source, target):
    peers.convert_accepting(source, target, "megatron", loader="bridge")
    return target


def errors_of(result, module):
    return [row for row in result["modules"] if row["module"] == module]


def assert_exact(result):
    """It passes, with each layer probed, nothing left unexercised, and no noise measured."""
    assert (located(result), result["unexercised"]) == (None, [])
    assert [row["noise"] for row in errors_of(result, "attention_far")] == [None, None]


@pytest.mark.parametrize(
    ("family", "rope", "context"),
    [
        ("llama", LINEAR, 10 << 20),
        ("llama", LLAMA3, 131072),
        ("qwen3", YARN, 32768),
        ("deepseek_v3", LATENT_YARN, 163840),
    ],
    ids=["linear", "llama3", "yarn", "latent"],
)
@pytest.mark.sample("linear", "latent")
def test_a_scaling_that_is_kept_passes_in_both_directions(family, rope, context, run, tmp_path):
    source = tiny.save(tmp_path / "hf", family, rope_parameters=rope, max_position_embeddings=context)
    target = convert(source, tmp_path / "out", tp=2)
    assert_exact(run(source, target))
    assert_exact(run(target, source))


@pytest.mark.parametrize(
    ("family", "rope", "fault", "context"),
    [
        ("llama", LLAMA3, {"factor": 8.0}, 131072),
        ("llama", LLAMA3, {"factor": 16.0}, 10 << 20),
        ("qwen3", YARN, {"factor": 2.0}, 32768),
        ("deepseek_v3", LATENT_YARN, {"factor": 39.0}, 163840),
    ],
    ids=["llama3", "ten million", "yarn", "latent"],
)
@pytest.mark.sample("ten million", "yarn")
def test_a_wrong_factor_shows_in_bf16_where_the_prompt_hides_it(family, rope, fault, context, run, tmp_path):
    source = tiny.save(tmp_path / "hf", family, rope_parameters=rope, max_position_embeddings=context)
    target = convert(source, tmp_path / "out")
    wrong = changed(source, rope_parameters=rope | fault)
    assert located(run(source, target, "bf16")) is None
    for pair in ((wrong, target), (target, wrong), (source, wrong)):
        assert located(run(*pair, "bf16")) == FAR


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": PLAIN | {"rope_type": "dynamic", "factor": 4.0}},
        {"rope_parameters": LONGROPE | {ORIGINAL: 4096}},
        {"rope_parameters": LONGROPE | {ORIGINAL: 131072}},
        {
            "model_type": "ministral3",
            "rope_parameters": YARN | {"factor": 1.0, "llama_4_scaling_beta": 0.1},
        },
    ],
    ids=["dynamic", "longrope", "longrope beyond the context", "queries"],
)
@pytest.mark.sample("dynamic", "queries")
def test_a_scaling_that_starts_late_and_is_lost_fails(changes, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama", rope_parameters=PLAIN, **LONG)
    scaled = changed(source, **changes)
    assert_exact(run(scaled, scaled))
    for pair in ((scaled, source), (source, scaled), (scaled, convert(source, tmp_path / "out"))):
        assert located(run(*pair)) == FAR


def test_sparse_attention_is_probed_in_every_layer(run, newest, tmp_path):
    """Some of its layers reuse another's choice of tokens."""
    source = peers.unpack("bridge_glm_moe_dsa", tmp_path) / "hf"
    weights.edit_config(source, rope_parameters=LATENT_YARN, max_position_embeddings=163840)
    target = for_bridge(source, tmp_path / "out")
    result = run(source, target, on=newest)
    assert (located(result), len(errors_of(result, "attention_far"))) == (None, 4)
    wrong = changed(source, rope_parameters=LATENT_YARN | {"factor": 39.0})
    found = [mismatch["module"] for mismatch in run(wrong, target, "bf16", on=newest)["mismatches"]]
    assert found.count("attention_far") == 4


def test_compressed_attention_is_probed_with_its_own_scaling(run, newest, tmp_path):
    """With so long a context the prompt is not cut, and it ends inside a group of compressed tokens."""
    source = peers.unpack("bridge_deepseek_v4", tmp_path) / "hf"
    main, compress = (open_side(source).config["rope_parameters"][kind] for kind in ("main", "compress"))
    rope = {"main": main, "compress": compress | {ORIGINAL: 65536, "factor": 16.0}}
    weights.edit_config(source, rope_parameters=rope, max_position_embeddings=1 << 20)
    target = for_bridge(source, tmp_path / "out")
    result = run(source, target, on=newest)
    assert (located(result), result["prompt"]["tokens"] % 4 > 0) == (None, True)
    wrong = changed(source, rope_parameters=rope | {"compress": rope["compress"] | {"factor": 8.0}})
    assert located(run(wrong, target, "bf16", on=newest)) == (1, "attention_far", None)


def test_a_scaling_that_starts_late_can_be_accepted(run, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama", rope_parameters=PLAIN | {"rope_type": "dynamic", "factor": 4.0})
    result = run(source, convert(source, tmp_path / "out", accept=["rope_scaling"]))
    assert (located(result), result["left_out"]) == (None, ["rope_scaling"])


def test_only_what_rounding_explains_is_allowed_to_a_far_row():
    rows = np.ones((3, 4), np.float32)
    moved = np.array([[0], [0], [0.01]], np.float32)
    want = Trace(far=FarRows([0, 10, 10_000_000], rows, rows + moved))

    def error(change):
        return trace_errors(Trace(far=want.far._replace(values=rows + change)), want).modules["attention_far"]

    assert error(3 * moved) == 0
    assert error(5 * moved) > 1e-3
    assert error(moved[::-1]) > 1e-3
    assert error(np.nan) == np.inf


@pytest.mark.parametrize("window", [4096, 8192, 32768])
@pytest.mark.sample("32768")
def test_a_window_that_is_missing_or_off_by_one_fails(window, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "mistral", sliding_window=window, **LONG)
    target = convert(source, tmp_path / "out", tp=2)
    assert_exact(run(source, target))
    for other in (None, window - 1, window + 1):
        wrong = changed(source, sliding_window=other)
        for pair in ((wrong, target), (target, wrong), (source, wrong)):
            result = run(*pair, "bf16")
            assert located(result) == (0, "attention_reach", None)
    words = f"position {window:,} attends to {window:,} tokens in the reference, and to {window + 1:,} in the target"
    assert words in result["first_mismatch"]["message"]


def test_a_window_on_the_wrong_layers_is_located(run, tmp_path):
    types = ["sliding_attention", "full_attention", "sliding_attention"]
    source = tiny.save(tmp_path / "hf", "gpt_oss", sliding_window=4096, num_hidden_layers=3, layer_types=types)
    target = convert(source, tmp_path / "out")
    wrong = changed(source, layer_types=[types[0], types[0], types[1]])
    assert located(run(source, target)) is None
    for pair in ((wrong, target), (target, wrong), (source, wrong)):
        found = [(mismatch["layer"], mismatch["module"]) for mismatch in run(*pair)["mismatches"]]
        assert found == [(1, "attention_reach"), (2, "attention_reach")]


def test_llama4s_chunks_and_its_scaling_of_queries(run, newest, tmp_path):
    source = peers.unpack("swift_llama4", tmp_path) / "hf"
    real = {"attention_chunk_size": 8192, "attn_temperature_tuning": True, "floor_scale": 8192}
    text = open_side(source).config["text_config"] | real | {"max_position_embeddings": 10 << 20}
    weights.edit_config(source, text_config=text)
    unturned = text["no_rope_layers"].index(0)
    for fault, place in (
        ({"attention_chunk_size": 4096}, (0, "attention_reach", None)),
        ({"attention_chunk_size": 8193}, (0, "attention_reach", None)),
        ({"floor_scale": 16384}, (unturned, "attention_far", None)),
    ):
        assert located(run(source, changed(source, text_config=text | fault))) == place
    names = ["attention_chunk_size", "attn_temperature_tuning"]
    target = open_side(convert(source, tmp_path / "out", accept=names))
    assert located(run(source, target, on=newest)) is None
    for kept, module in zip(names, ("attention_far", "attention_reach"), strict=True):
        assert located(run(source, dataclasses.replace(target, accepted=(kept,)), on=newest))[1] == module


@pytest.mark.parametrize(("sequence", "place"), [(4096, None), (4097, (0, "attention_reach", None))])
def test_a_run_answers_only_for_a_window_that_its_sequences_filled(sequence, place, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "mistral", sliding_window=None, **LONG)
    trained = convert(source, tmp_path / "run", "megatron-legacy")
    (path,) = trained.glob("*/mp_rank_00/*.pt")
    weights.edit_rank(path, lambda state: setattr(state["args"], "seq_length", sequence))
    result = run(trained, changed(source, sliding_window=4096))
    assert located(result) == place
    assert any("window of 4096 tokens" in note for note in result["unexercised"]) == (place is None)
