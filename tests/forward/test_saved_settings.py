"""The check runs the settings that Megatron saved, so a fault of the converter's reaches one side only."""

import contextlib
import dataclasses
import json
import sys
from pathlib import Path

import pytest
import torch
import yaml

import reshard
from reshard.api import _forward as forward
from reshard.blocks.gqa import megatron as gqa
from reshard.errors import InputError, MismatchError
from reshard.formats.megatron import agreement, common_state, identify
from reshard.formats.megatron.args import read
from reshard.forward.driver import check
from reshard.forward.driver.data import parse
from reshard.forward.driver.evaluate import Settings, evaluate
from reshard.forward.driver.saved import as_saved
from reshard.layout import Layout
from reshard.storage.local import LocalStore
from tests.forward.helpers import LLAMA3, YARN, convert, located, open_side
from tests.support import golden, tiny, weights

pytestmark = pytest.mark.slow
GONE = object()


class Run:
    """A model and its Megatron checkpoint. The side is opened once, so only the check sees what is edited later."""

    def __init__(self, folder, family, to="megatron", **changes):
        self.hf = tiny.save(folder / "hf", family, **changes)
        self.path = convert(self.hf, folder / "run", to)
        self.side = open_side(self.path)
        self.folder = Path(self.side.store.url)

    def edit_args(self, **changes):
        (self.folder / "run_config.yaml").unlink(missing_ok=True)
        for path in [*self.folder.glob("common.pt"), *self.folder.glob("mp_rank_*/*.pt")]:
            weights.edit_rank(path, lambda state: update(vars(state["args"]), changes))
        return self.side

    def edit_run_config(self, keep_args=False, **changes):
        if not keep_args:
            torch.save({}, self.folder / "common.pt")
        document = yaml.safe_load((self.folder / "run_config.yaml").read_text())
        update(document["model"], changes)
        (self.folder / "run_config.yaml").write_text(yaml.safe_dump(document))
        return self.side


def update(settings, changes):
    settings.update(changes)
    for name in [name for name, value in changes.items() if value is GONE]:
        del settings[name]


@pytest.fixture
def llama(tmp_path):
    return Run(tmp_path, "llama")


@pytest.fixture
def on_our_ranks(group, monkeypatch):
    monkeypatch.setattr(forward, "LocalGroup", lambda device: contextlib.nullcontext(group))


def misread(monkeypatch, **fields):
    saved_fields = read.saved_fields
    monkeypatch.setattr(read, "saved_fields", lambda saved: saved_fields(saved) | fields)


def bare(run):
    """As Megatron-LM leaves it, with no config to export."""
    (run.folder / "huggingface/config.json").unlink()
    return run.path


@pytest.mark.parametrize(
    ("family", "fields", "place"),
    [
        pytest.param("llama", {"rope_theta": 10000.0}, (0, "attention", None), id="rope_theta"),
        pytest.param("qwen3_moe", {"normalise_top_k": False}, (0, "routing", None), id="normalise_top_k"),
    ],
)
def test_a_misread_argument_fails_an_export(family, fields, place, run, monkeypatch, tmp_path):
    source = bare(Run(tmp_path, family))
    misread(monkeypatch, **fields)
    export = convert(source, tmp_path / "export", "hf")
    assert located(run(source, export)) == place
    monkeypatch.setattr(check, "as_saved", lambda side: (side, []))  # the converter's reading on both sides
    assert located(run(source, export)) is None


def test_convert_verify_and_eval_all_run_what_was_saved(llama, on_our_ranks, group, monkeypatch, tmp_path):
    source = bare(llama)
    misread(monkeypatch, rope_theta=10.0)
    with pytest.raises(MismatchError, match="Layer 0, attention"):
        reshard.convert(source, tmp_path / "export", "hf", verify="forward", executor="local")
    other = convert(source, tmp_path / "other", "hf")
    assert not reshard.verify(other, source, level="forward", executor="local").ok
    ids = torch.arange(5, 45)[None]
    want = tiny.build("llama")(ids, labels=ids).loss.item()
    documents = parse(json.dumps({"input_ids": ids[0].tolist()}).encode(), "data.jsonl")
    found = [evaluate(group, open_side(path), documents, Settings(Layout()), print).loss for path in (source, other)]
    assert found[0] == pytest.approx(want, abs=1e-4) != found[1]


@pytest.mark.parametrize(
    ("to", "wrong", "module"),
    [
        pytest.param("megatron", {"rotary_base": 10000}, "attention", id="rotary_base"),
        pytest.param("megatron-legacy", {"moe_router_pre_softmax": True}, "routing", id="pre_softmax"),
    ],
)
def test_a_miswritten_argument_fails(to, wrong, module, run, monkeypatch, tmp_path):
    """The converter reads its own arguments back, and refuses these. Here it is as blind as it was wrong."""
    language_args = common_state.language_args
    monkeypatch.setattr(common_state, "language_args", lambda *args: language_args(*args) | wrong)
    for reader in (agreement, identify):
        monkeypatch.setattr(reader, "contradicted", lambda arch, args: {})
    made = Run(tmp_path, "qwen3_moe", to)
    assert located(run(made.hf, made.side)) == (0, module, None)


def test_two_names_swapped_in_the_weight_tables_fail(run, monkeypatch, tmp_path):
    params, pair = gqa.MegatronGqa.params, ("self_attention.q_layernorm.weight", "self_attention.k_layernorm.weight")
    swapped = dict(zip(pair, pair[::-1], strict=True))

    def wrong(self):
        return [dataclasses.replace(param, name=swapped.get(param.name, param.name)) for param in params(self)]

    monkeypatch.setattr(gqa.MegatronGqa, "params", wrong)
    made = Run(tmp_path, "qwen3")
    weights.assert_same(convert(made.path, tmp_path / "back", "hf"), made.hf)  # which is why a round trip is no proof
    assert located(run(made.hf, made.side)) == (0, "attention", None)


@pytest.mark.parametrize(
    ("changes", "module"),
    [
        pytest.param({"rotary_interleaved": True}, "attention", id="rotary_interleaved"),
        pytest.param({"norm_epsilon": GONE, "layernorm_epsilon": 1e-3}, "attention_norm", id="newer_name"),
        pytest.param({"no_rope_freq": 1}, "attention", id="unknown_to_the_reader"),
        pytest.param({"qk_l2_norm": True}, "attention", id="part_of_the_layer_spec"),
        pytest.param({"swiglu": False, "quick_geglu": True}, "mlp", id="activation"),
        pytest.param({"rope_scaling": {"type": "linear", "factor": 2.0}}, "attention", id="ms_swift_rope_scaling"),
    ],
)
def test_an_edit_of_the_saved_arguments_alone_fails(changes, module, llama, run):
    assert located(run(llama.hf, llama.edit_args(**changes))) == (0, module, None)


def test_a_key_that_transformers_ignores_excuses_nothing(llama, run):
    """The run rotated half of each head. transformers' Llama rotates all of it, whatever its config says."""
    export = open_side(llama.hf)
    rope = export.config["rope_parameters"] | {"partial_rotary_factor": 0.5}
    export = dataclasses.replace(export, config={**export.config, "rope_parameters": rope})
    assert located(run(llama.edit_args(rotary_percent=0.5), export)) == (0, "attention", None)


def test_the_run_config_counts_where_there_are_no_arguments(llama, run):
    result = run(llama.hf, llama.edit_run_config(keep_args=True, rotary_base=10))
    note = "rotary_base=10, which is saved as well as the 50000 that ran (target)"
    assert (located(result), result["unexercised"]) == (None, [note])
    assert located(run(llama.hf, llama.edit_run_config())) == (0, "attention", None)


def test_how_a_gpu_job_ran_changes_nothing_and_is_not_listed(run, tmp_path):
    made = Run(tmp_path, "qwen2_moe")
    side = made.edit_args(
        **dict.fromkeys(("sequence_parallel", "tp_comm_overlap", "moe_shared_expert_overlap", "fp16"), True),
        **dict.fromkeys(("apply_rope_fusion", "moe_permute_fusion", "moe_router_fusion", "flash_decode"), True),
        **dict.fromkeys(("apply_query_key_layer_scaling", "cpu_offloading", "moe_enable_deepep"), True),
        fp8="hybrid",
        fp8_quantizer_factory="os.abort",
        config_logger_dir=str(tmp_path / "log"),
        recompute_granularity="full",
        cuda_graph_impl="local",
        context_parallel_size=8,
        hidden_dropout=0.5,
        moe_token_dispatcher_type="flex",
        moe_layer_freq="([1] * 2)",
        moe_router_load_balancing_type=["aux_loss", "seq_aux_loss"],
        moe_aux_loss_coeff=[0.1, 0.1],
    )
    assert as_saved(side)[0].megatron_args["moe_layer_freq"] == [1, 1]
    result = run(made.hf, made.edit_args(moe_layer_freq=1))
    assert (located(result), result["unexercised"], (tmp_path / "log").exists()) == (None, [], False)


def test_what_did_not_run_as_saved_is_listed(llama, run, group):
    llama.edit_args(rotary_base=GONE, a_forks_own_gain=2.0, spec=["my.specs", "a"], moe_input_jitter_eps=0.1)
    side = open_side(llama.path)
    result = run(llama.hf, side)
    summary = evaluate(group, side, parse(b'{"input_ids": [1, 2, 3]}', "data.jsonl"), Settings(Layout()), print).summary
    assert located(result) is None
    for text in ("; ".join(result["unexercised"]), summary[-1]):
        assert "the run's own rotary_base: " in text
        assert "the saved a_forks_own_gain, spec, moe_input_jitter_eps in training" in text


def test_a_setting_that_this_release_lacks_is_refused_before_anything_is_written(on_our_ranks, tmp_path):
    made = Run(tmp_path, "deepseek_v3")
    made.edit_args(attention_latent_norm_epsilon=1e-3)
    with pytest.raises(InputError, match=r"no attention_latent_norm_epsilon.*0\.001.*another release"):
        reshard.convert(made.path, tmp_path / "out", "hf", verify="forward", executor="local")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "rope"),
    [
        pytest.param("llama", LLAMA3, id="llama3"),
        pytest.param("qwen3", YARN, id="yarn"),
        pytest.param("deepseek_v3", YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, id="latent_yarn"),
    ],
)
def test_ms_swifts_rope_scaling_runs_as_transformers_computes_it(family, rope, run, tmp_path):
    side = Run(tmp_path, family).edit_args(rope_scaling=rope, rotary_base=rope["rope_theta"])
    assert located(run(tiny.save(tmp_path / "scaled", family, rope_parameters=rope), side)) is None


def test_a_rope_scaling_that_no_argument_says_is_listed(llama):
    (note,) = as_saved(llama.edit_args(rope_scaling={"rope_type": "dynamic", "factor": 2.0}))[1]
    assert note.startswith("the saved rope_scaling, {")


def test_real_saves_leave_nothing_to_list_but_for_ms_swift_4(tmp_path):
    notes = {}
    for name in golden.NAMES:
        root = golden.unpack(name, tmp_path)
        notes[name] = as_saved(open_side(root / "torch_dist", like=root / "hf"))[1]
    (note,) = notes.pop("peer_swift_deepseek_v3_mtp_ep2")
    assert "norm_epsilon" in note and "moe_router_topk_scaling_factor" in note
    assert not any(notes.values())


def test_qwen3_nexts_settings_reach_the_config_by_name(llama, tmp_path):
    from reshard.forward.rank.mcore.config import configure

    root = golden.unpack("frontier/bridge_qwen3_next", tmp_path)
    side, _ = as_saved(dataclasses.replace(llama.side, store=LocalStore(str(root / "torch_dist/iter_0000000"))))
    config = configure(side, Layout(), torch.float32)
    assert config.experimental_attention_variant == "gated_delta_net"
    assert (config.attention_output_gate, config.layernorm_zero_centered_gamma) == (True, True)
    assert (config.linear_attention_freq, config.linear_key_head_dim) == ([1, 1, 0], 5)
    assert as_saved(llama.edit_args(apply_layernorm_1p=True))[0].megatron_args["layernorm_zero_centered_gamma"]


class Hostile:
    def __reduce__(self):
        return sys.exit, ("a saved value ran",)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        pytest.param("softmax_scale", Hostile(), id="pickled_call"),
        pytest.param("moe_layer_freq", "__import__('sys').exit()", id="code_for_a_pattern"),
        pytest.param("moe_layer_freq", "[1]*999999*999999", id="pattern_without_end"),
    ],
)
def test_an_argument_that_is_not_plain_data_is_refused_by_name(name, value, llama, run):
    with pytest.raises(InputError, match=rf"{name}.*check the bytes alone"):
        run(llama.edit_args(**{name: value}), llama.hf)


def test_no_target_in_a_run_config_is_imported(llama, run, group, monkeypatch, tmp_path):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    side = llama.edit_run_config(_target_="planted.Provider")
    result = run(llama.hf, side)
    assert (located(result), ["planted." in note for note in result["unexercised"]]) == (None, [True])
    with pytest.raises(InputError, match=r"saved activation_func is 'planted\.silu'"):
        run(llama.hf, llama.edit_run_config(activation_func={"_target_": "planted.silu"}))
