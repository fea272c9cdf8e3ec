"""Granite's multipliers reach Megatron through muP's flags alone, and a muP run's factors reach its export."""

import contextlib

import pytest

import reshard
from reshard.api import _forward
from reshard.edits import fold
from reshard.errors import InputError, MismatchError
from tests.forward.helpers import convert, located, open_side, without_flag
from tests.support import tiny, weights

pytestmark = pytest.mark.slow
MUP = {"use_mup": True, "mup_embedding_mult": 3.3, "mup_base_hidden_size": 10, "mup_base_head_dim": 3.0}


def edit_args(run, change):
    for path in run.glob("*/run_config.yaml"):
        path.unlink()
    weights.edit_rank(next(run.glob("*/common.pt")), lambda state: change(vars(state["args"])))
    return run


def use_ranks(group, monkeypatch):
    monkeypatch.setattr(_forward, "LocalGroup", lambda device: contextlib.nullcontext(group))


@pytest.fixture
def granite(tmp_path):
    source = tiny.save(tmp_path / "hf", "granitemoe", rms_norm_eps=1e-2)
    return source, convert(source, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("use_mup", "embedding"),
        ("mup_embedding_mult", "embedding"),
        ("mup_output_mult", "output"),
        ("mup_base_head_dim", "attention"),
        ("norm_epsilon", "attention_norm"),
    ],
)
def test_granite_fails_without_any_one_flag(name, module, granite, run):
    source, target = granite
    side = without_flag(open_side(target), "--" + name.replace("_", "-"))
    assert located(run(source, side))[1] == module


def test_granite_fails_if_mup_is_printed_and_not_saved(granite, run):
    source, target = granite
    side = open_side(target)
    edit_args(target, lambda args: args.update(use_mup=False, softmax_scale=None))
    assert located(run(source, side))[1] == "embedding"


def test_granite_passes_both_ways_and_as_an_earlier_release_saved_it(granite, run):
    def as_released(args):
        for name in [name for name in args if "mup" in name]:
            del args[name]
        args.update(embedding_multiplier=3.0, residual_multiplier=0.7, logits_scaling=2.0)
        args.update(softmax_scale=0.3, norm_epsilon=1e-2)

    source, target = granite
    assert located(run(target, source)) is None
    edit_args(target, as_released)
    assert located(run(source, target)) is None
    assert located(run(target, source)) is None


def test_a_release_without_mup_is_refused_before_the_work(group, monkeypatch, tmp_path):
    use_ranks(group, monkeypatch)
    source = tiny.save(tmp_path / "hf", "granitemoe")
    with pytest.raises(InputError, match=r"0\.16\.1 has no use_mup.*0\.21 or newer"):
        reshard.convert(source, tmp_path / "out", "megatron", verify="forward", executor="local")
    assert not (tmp_path / "out").exists()
    run = mup_run(tmp_path / "mup", "llama")
    monkeypatch.setattr(_forward.ForwardCheck, "run", lambda *args: pytest.fail("the weights were read"))
    with pytest.raises(InputError, match="has no use_mup"):
        reshard.verify(tmp_path / "mup/hf", run, level="forward", executor="local")


def test_a_run_that_never_applied_the_multipliers_is_not_given_them(granite, run, tmp_path):
    def without_mup(args):
        for name in [name for name in args if "mup" in name or name == "softmax_scale"]:
            del args[name]
        args["norm_epsilon"] = 1e-2
        args["seq_length"] = 16  # As a run that trained saves it.

    source, target = granite
    (edit_args(target, without_mup) / "reshard.json").unlink()
    assert located(run(target, source))[1] == "embedding"
    names = ["attention_multiplier", "embedding_multiplier", "logits_scaling", "residual_multiplier"]
    result = run(target, convert(target, tmp_path / "export", "hf", accept=names))
    assert (located(result), result["left_out"]) == (None, names)


def mup_run(folder, family):
    run = convert(tiny.save(folder / "hf", family), folder / "run")
    (run / "reshard.json").unlink()
    return edit_args(run, lambda args: args.update(MUP))


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "deepseek_v3"], ids=["tied", "query_norm", "latent"])
def test_an_export_with_folded_factors_passes(family, newest, run, monkeypatch, tmp_path):
    use_ranks(newest, monkeypatch)
    source = mup_run(tmp_path, family)
    done = reshard.convert(source, tmp_path / "export", "hf", verify="forward", executor="local")
    assert done.folded and done.verify["forward"]["whole_model"]
    mlps = [row["tolerance"] for row in done.verify["forward"]["modules"] if row["module"] == "mlp"]
    assert max(mlps) < 1e-4  # only what holds a product is allowed its rounding
    assert located(run(tmp_path / "export", source)) is None
    assert reshard.verify(source, tmp_path / "export", level="forward", executor="local").ok


@pytest.mark.parametrize(
    ("family", "missing", "where"),
    [
        ("qwen2", "the embedding", "embedding"),
        ("qwen2", "the final norm", "output"),
        ("qwen3", "the output layer", "output"),
        ("qwen3", "the queries", "attention"),
    ],
)
def test_an_export_that_lacks_a_factor_fails(family, missing, where, newest, monkeypatch, tmp_path):
    use_ranks(newest, monkeypatch)
    folds = fold._folds
    monkeypatch.setattr(fold, "_folds", lambda *args: (one for one in folds(*args) if one.what != missing))
    with pytest.raises(MismatchError, match=f"{where}: relative error"):
        reshard.convert(mup_run(tmp_path, family), tmp_path / "export", "hf", verify="forward", executor="local")
