"""--family: a guess is published only if transformers' own class for the real type agrees with Megatron."""

import contextlib
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import reshard
from reshard.api import _forward
from reshard.errors import InputError, MismatchError
from reshard.forward.rank.hf.guessed import miswired
from tests.forward.helpers import located
from tests.forward.installs import group_with
from tests.oracle.reference import assert_same_bits
from tests.support import any_type, tiny, weights
from tests.support.command_line import run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def on_ranks_with_planted_types():
    with group_with(Path(__file__).parent / "planted") as ranks, pytest.MonkeyPatch.context() as patch:
        patch.setattr(_forward, "LocalGroup", lambda device: contextlib.nullcontext(ranks))
        yield


def retyped(folder, model_type, **changes):
    """A Qwen3 under another type."""
    tiny.save(folder, "qwen3", num_hidden_layers=3)
    weights.edit_config(folder, model_type=model_type, architectures=["Model"], **changes)
    return folder


def convert(source, target, to="megatron", **options):
    return reshard.convert(source, target, to, executor="local", **options)


def is_published(target):
    return (target / "latest_checkpointed_iteration.txt").exists() or (target / "config.json").exists()


@pytest.fixture(scope="module")
def proved(on_ranks_with_planted_types, tmp_path_factory):
    root = tmp_path_factory.mktemp("proved")
    source = retyped(root / "hf", "unchanged")
    return SimpleNamespace(hf=source, mcore=root / "mcore", result=convert(source, root / "mcore", family="auto"))


def test_a_right_guess_is_proved_and_recorded(proved):
    assert proved.result.family == "qwen3"
    assert proved.result.verify["forward"]["ok"]
    record = json.loads((proved.mcore / "reshard.json").read_text())
    assert record["guess"] == {"model_type": "unchanged", "family": "qwen3", "switches": {}}


def test_later_commands_follow_it(proved, tmp_path):
    assert reshard.inspect(proved.mcore).family == "qwen3"
    assert "--qk-layernorm" in reshard.args(proved.mcore).flags
    assert reshard.verify(proved.hf, proved.mcore).ok
    assert "forward" in reshard.plan(proved.mcore, "hf", executor="local").checks
    assert convert(proved.mcore, tmp_path / "ranks", "megatron-legacy", tp=2).verify["level"] == "bytes"
    assert convert(tmp_path / "ranks", tmp_path / "back", "hf").verify["forward"]["ok"]
    assert_same_bits(tmp_path / "back", proved.hf)
    assert (tmp_path / "back/config.json").read_bytes() == (proved.hf / "config.json").read_bytes()
    assert reshard.verify(tmp_path / "back").ok


def test_another_framework_does_not_follow_it_unchecked(proved, tmp_path):
    llama = tiny.save(tmp_path / "llama", "llama", num_hidden_layers=3, head_dim=2)
    convert(llama, tmp_path / "nanotron", "nanotron")
    guess = json.loads(next(proved.mcore.glob("*/huggingface/reshard_family.json")).read_text())
    (llama / "reshard_family.json").write_text(json.dumps(guess | {"family": "llama", "resolved": {}, "judged": []}))
    weights.edit_config(llama, model_type="unchanged")
    with pytest.raises(InputError, match="Leave out --verify none"):
        convert(tmp_path / "nanotron", tmp_path / "out", "hf", like=llama, verify="none")


def test_a_run_with_no_config_exports_like_its_original(proved, tmp_path):
    run_folder = shutil.copytree(proved.mcore, tmp_path / "run", ignore=shutil.ignore_patterns("hugg*", "reshard.json"))
    assert convert(run_folder, tmp_path / "back", "hf", like=proved.hf, family="auto").verify["forward"]["ok"]
    assert_same_bits(tmp_path / "back", proved.hf)


@pytest.mark.parametrize(
    ("model_type", "layer", "module"),
    [
        ("other_rope_order", 0, "attention"),
        ("norm_on_other_axes", 0, "attention"),
        ("no_positions", 2, "attention"),
        ("clamp_in_the_code", 1, "mlp"),
    ],
)
def test_equal_keys_prove_nothing(model_type, layer, module, tmp_path):
    with pytest.raises(MismatchError, match=f"Layer {layer}, {module}: .* cannot be") as failure:
        convert(retyped(tmp_path / "hf", model_type), tmp_path / "out", family="qwen3")
    assert located(failure.value.result.verify["forward"]) == (layer, module, None)
    assert not is_published(tmp_path / "out")


@pytest.mark.parametrize(("model_type", "layer"), [("helium", 0), ("smollm3", 3)])
@pytest.mark.sample("smollm3-3")
def test_nor_do_those_of_real_types(model_type, layer, tmp_path):
    with pytest.raises(MismatchError, match=f"Layer {layer}, attention: "):
        convert(any_type.save(tmp_path / "hf", model_type), tmp_path / "out", family="llama")


@pytest.mark.parametrize(
    ("model_type", "changes", "switches"),
    [
        ("phi3", {}, {}),
        ("phi3", {"partial_rotary_factor": 0.75}, {}),
        ("helium", {}, {"gqa.interleaved": True}),
        ("glm", {}, {"gqa.interleaved": True}),
    ],
    ids=["fused", "fused and partial", "pairs", "all three"],
)
@pytest.mark.sample("fused", "all three")
def test_fused_matrices_and_other_ropes_are_switches(model_type, changes, switches, tmp_path):
    source = any_type.save(tmp_path / "hf", model_type, **changes)
    assert convert(source, tmp_path / "mcore", family="auto", tp=2).verify["forward"]["ok"]
    assert json.loads((tmp_path / "mcore/reshard.json").read_text())["guess"]["switches"] == switches
    convert(tmp_path / "mcore", tmp_path / "back", "hf")
    assert_same_bits(tmp_path / "back", source)


def test_a_window_beyond_the_prompt_is_probed_whatever_layer_types_says(tmp_path):
    window = {"sliding_window": 500, "use_sliding_window": True, "max_position_embeddings": 1024}
    with pytest.raises(MismatchError, match="Layer 0, attention reach"):
        convert(retyped(tmp_path / "hf", "window_everywhere", **window), tmp_path / "out", family="qwen3")


def test_a_decoder_that_loops_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not run each layer once"):
        convert(retyped(tmp_path / "hf", "looped"), tmp_path / "out", family="qwen3")


@pytest.mark.parametrize(("factor", "shared", "module"), [(1, None, None), (2, None, "residual"), (1, {}, "inputs")])
def test_what_a_decoder_does_between_its_layers_is_noticed(factor, shared, module):
    body = tiny.build("llama").model

    def forward(inputs_embeds):
        for layer in body.layers:
            inputs_embeds = layer(inputs_embeds, shared=shared) * factor
        return body.norm(inputs_embeds)

    body.forward = forward
    assert [fault.module for fault in miswired(body, torch.device("cpu"))] == ([module] if module else [])


def test_no_rerun_publishes_a_wrong_guess(tmp_path):
    source = retyped(tmp_path / "hf", "no_positions")
    target = tmp_path / "out"
    command = ["convert", source, target, "--to", "megatron", "--executor", "local"]
    assert run(*command, "--family", "qwen3")[0] == 1
    lent = shutil.copytree(next(target.glob("*/huggingface")), tmp_path / "lent")
    for flags, status in [
        (["--family", "qwen3", "--verify", "bytes"], 1),
        (["--like", lent, "--overwrite"], 1),
        (["--family", "qwen3", "--verify", "bytes", "--accept", "failed_forward_check"], 2),
        (["--like", lent, "--verify", "none", "--overwrite"], 2),
        (["--verify", "bytes", "--accept", "failed_forward_check"], 2),
    ]:
        assert run(*command, *flags)[0] == status, flags
        assert not is_published(target)
    with pytest.raises(InputError, match="Its family was a guess"):
        reshard.inspect(target)


@pytest.mark.parametrize(
    ("options", "refusal"),
    [
        ({"verify": "none"}, "Leave out --verify none"),
        ({"verify_dtype": "bf16"}, "only in fp32"),
        ({"dtype": "fp16"}, "rounded on the way"),
        ({"accept": "zeros"}, "zeros cannot be accepted"),
        ({"accept": "hidden-act"}, "hidden-act cannot be accepted"),
        ({"to": "hf"}, "would prove nothing of the guess"),
        ({"to": "nanotron"}, "between transformers and Megatron"),
        ({"loader": "bridge"}, "Use --loader megatron"),
        ({"layers": "0"}, "--layers needs the model's own family"),
        ({"family": "mixtral"}, "The family mixtral does not fit"),
        ({"family": "olmoe"}, "Choose from auto, llama"),
    ],
)
def test_a_job_that_could_not_prove_it_is_refused(options, refusal, proved, tmp_path):
    with pytest.raises(InputError, match=refusal):
        convert(proved.hf, tmp_path / "out", **{"family": "qwen3"} | options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("model_type", "changes", "refusal"),
    [
        ("acme", {"auto_map": {"AutoModelForCausalLM": "code.Model"}}, "own code is never run"),
        ("unchanged", {"attention_chunk_size": 4096}, "cannot exercise 'attention_chunk_size'"),
        ("unchanged", {"hidden_act": "gelu"}, "hidden_act is 'gelu'.* cannot be accepted"),
    ],
)
def test_a_model_that_cannot_be_proved_is_refused(model_type, changes, refusal, tmp_path):
    with pytest.raises(InputError, match=refusal):
        reshard.plan(retyped(tmp_path / "hf", model_type, **changes), "megatron", family="auto", executor="local")


def test_a_recorded_guess_does_not_cover_a_changed_config(proved, tmp_path):
    source = retyped(tmp_path / "hf", "unchanged", attention_chunk_size=4096)
    shutil.copy(next(proved.mcore.glob("*/huggingface/reshard_family.json")), source)
    with pytest.raises(InputError, match="cannot exercise 'attention_chunk_size'"):
        convert(source, tmp_path / "out")
    (source / "reshard_family.json").write_text('{"family": 1}')
    with pytest.raises(InputError, match="is damaged"):
        convert(source, tmp_path / "out")


@pytest.mark.parametrize(("model_type", "layers_run"), [("always_normalised", [1, 1, 3]), ("never_normalised", [1, 3])])
def test_several_that_fit_are_tried_on_one_layer_of_each_kind(model_type, layers_run, tmp_path, monkeypatch):
    """Qwen3-MoE follows norm_topk_prob, which is off. Mixtral normalises the routing's weights whatever it says."""
    sizes = {"num_hidden_layers": 3, "intermediate_size": 40, "norm_topk_prob": False}
    source = tiny.save(tmp_path / "hf", "qwen3_moe", save_options={"save_original_format": False}, **sizes)
    weights.edit_config(source, model_type=model_type, architectures=["Model"])
    counts = []
    compare = _forward.ForwardCheck.compare

    def counting(check, reference, target):
        counts.append(reference.sizes.layers)
        return compare(check, reference, target)

    monkeypatch.setattr(_forward.ForwardCheck, "compare", counting)
    done = convert(source, tmp_path / "out", family="auto")
    assert counts == layers_run
    assert done.family == {"always_normalised": "mixtral", "never_normalised": "qwen3_moe"}[model_type]


def test_the_refusal_of_an_unknown_type_names_the_family_and_the_flag(proved, tmp_path):
    with pytest.raises(InputError, match="Its tensors fit qwen3: with --family qwen3"):
        convert(proved.hf, tmp_path / "out")
