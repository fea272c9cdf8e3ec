"""People upload a Hugging Face target as it is, so nothing that reshard writes there says where its inputs were."""

import shutil

import pytest

import reshard
from reshard.errors import InputError, MismatchError
from reshard.run import redact
from reshard.run.job.context import Context
from reshard.storage import open_store
from tests.run.changes import SMALL, flip_unseen, record
from tests.support import golden, plain_model, weights

SECRET = "private runs"


@pytest.fixture
def home(tmp_path):
    (tmp_path / SECRET).mkdir()
    return tmp_path / SECRET


def leaks(out):
    names = [b"private", b" runs", bytes(out.parents[1])]
    return [path for path, data in weights.contents(out).items() if any(name in data for name in names)]


@pytest.mark.parametrize("to", ["hf", "peft"])
def test_a_source_and_an_adapter(to, home):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", home)
    reshard.convert(folder / "hf", home / "out", to, adapter=folder / "adapter")
    assert leaks(home / "out") == []
    assert reshard.convert(folder / "hf", home / "out", to, adapter=folder / "adapter").read_bytes == 0


def test_a_megatron_run_and_its_like(home):
    folder = golden.unpack("llama_tp2pp2", home)
    reshard.convert(folder / "torch_dist", home / "out", "hf", like=folder / "hf")
    assert leaks(home / "out") == []


def test_an_average(home):
    sources = [plain_model.save(home / f"in{seed}", **SMALL, seed=seed) for seed in range(2)]
    reshard.average(sources, home / "out", "hf")
    assert leaks(home / "out") == []


def test_warnings_and_the_messages_of_checks(home, monkeypatch):
    source, out = plain_model.save(home / "in", **SMALL), home / "out"

    def fail(run, store):
        run.outcome.checks["forward"] = {
            "ok": False,
            "first_mismatch": {"message": f"{store.url} differs from {source}/model.safetensors."},
            "summary": [f"It ran {source}."],
            "world_size": 1,
        }

    with monkeypatch.context() as patch, pytest.raises(MismatchError, match=SECRET):
        patch.setattr("reshard.planner.plan.Plan.warnings", [f"{source} has no optimizer files."])
        patch.setattr(Context, "check_forward", fail)
        reshard.convert(source, out, "hf")
    assert record(out)["warnings"] == ["<location> has no optimizer files."]
    reshard.convert(source, out, "hf", accept=["failed_forward_check"])
    assert record(out)["verify"]["first_mismatch"]["message"] == "<location> differs from <location>."
    flip_unseen(out / "model.safetensors")
    with pytest.raises(MismatchError, match=SECRET):
        reshard.convert(source, out, "hf", accept=["failed_forward_check"])
    assert not record(out)["verify"]["bytes"]["ok"]
    assert leaks(out) == []


def test_another_source_and_another_edit_are_still_noticed(home):
    source, out = plain_model.save(home / "in", **SMALL), home / "out"
    weights.edit_config(source, _name_or_path="base")
    reshard.convert(source, out, "hf", set={"_name_or_path": "s3://private/one"})
    assert leaks(out) == ["config.json"]  # as the user asked
    with pytest.raises(InputError, match="--set has changed"):
        reshard.convert(source, out, "hf", set={"_name_or_path": "s3://private/two"})
    with pytest.raises(InputError, match=r"the source has changed from another place to .*copy"):
        reshard.convert(shutil.copytree(source, home / "copy"), out, "hf", set={"_name_or_path": "s3://private/one"})


def test_a_trainers_format_keeps_its_source(home):
    source = plain_model.save(home / "in", **SMALL)
    reshard.convert(source, home / "out", "megatron")
    assert record(home / "out")["source"]["url"] == str(source)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("See /data/my runs/iter_1/common.pt, and /data/my runs.", "See <location>, and <location>."),
        ("From s3://bucket/a (or '/mnt/b'), or --like=~/c", "From <location> (or '<location>'), or --like=<location>"),
        ("1 / logits_scaling, q/k norms, original/params.json", "1 / logits_scaling, q/k norms, original/params.json"),
    ],
)
def test_only_locations_are_removed_from_a_message(text, wanted):
    assert redact.removed({"notes": [text]}, [open_store("/data/my runs/iter_1")]) == {"notes": [wanted]}


@pytest.mark.slow
def test_a_bucket(bucket, home):
    source = bucket.upload(plain_model.save(home / "in", **SMALL), "private")
    reshard.convert(source, home / "out", "hf", src_options=bucket.options)
    assert leaks(home / "out") == []
    assert bucket.name not in (home / "out/reshard.json").read_text()
