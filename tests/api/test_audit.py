"""reshard verify with one checkpoint."""

import json
import shutil

import pytest
import torch
from click.testing import CliRunner
from reshard_actors.cluster import connect

import reshard
from reshard.cli.app import app
from reshard.containers.elements import locate
from reshard.dtypes import SIZE
from reshard.edits import optimizer
from reshard.families.family import NoFamilyError
from reshard.sources.detect import open_checkpoint
from reshard.storage import open_store
from tests.released import cases
from tests.support import golden, tiny, weights
from tests.support.ray_cluster import grow, ray_cluster

EXPERT = "model.layers.1.mlp.experts.{}.{}_proj.weight"
TARGETS = {
    "hf": {"to": "hf", "max_shard_size": "400kB"},
    "fp8": {"to": "hf", "dtype": "fp8"},
    "megatron": {"to": "megatron", "tp": 2, "ep": 2},
    "megatron-legacy": {"to": "megatron-legacy", "tp": 2, "pp": 2},
}
WITH_STATE = "v021_llama_tp2dp2_optim_fully_reshardable"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("original"), "qwen3_moe", hidden_size=128, moe_intermediate_size=128)


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "source")


def command(*words):
    return CliRunner().invoke(app, ["verify", *map(str, words)], catch_exceptions=False)


def overwrite(folder, name, change):
    """Change the bytes of a logical tensor's first part, and return its file."""
    checkpoint = open_checkpoint(open_store(folder))
    if checkpoint.optimizer:
        checkpoint = optimizer.keep(checkpoint, optimizer.read_state(checkpoint))
    blob, piece = checkpoint.stored[name].parts[0]
    blob = locate(checkpoint.store, blob)
    size = SIZE[blob.dtype]
    with open(checkpoint.store.name(blob.path), "r+b") as file:
        file.seek(start := blob.offset + piece.offset * size)
        data = change(file.read((piece.end - piece.offset) * size))
        file.seek(start)
        file.write(data)
    return folder


def flip(data):
    return bytes([data[0] ^ 1])


def named(result):
    return [(finding["kind"], finding["tensor"] or finding["file"]) for finding in result.findings]


@pytest.mark.parametrize("target", TARGETS)
def test_a_copy_passes_until_one_bit_changes(source, tmp_path, target):
    reshard.convert(source, tmp_path / "out", **TARGETS[target])
    copy = (tmp_path / "out").rename(tmp_path / "elsewhere")
    shutil.rmtree(source)
    result = reshard.verify(copy)
    assert (result.ok, result.record["digests"], result.warnings) == (True, True, [])

    before = weights.contents(overwrite(copy, "layers.1.attn.k", flip))
    result = reshard.verify(copy)
    assert not result.ok and named(result) == [("values", "layers.1.attn.k")]
    assert weights.contents(copy) == before


@pytest.mark.parametrize("name", cases.FINISHED)
@pytest.mark.parametrize("release", cases.ARCHIVES)
def test_a_released_record_is_held_too(release, name, tmp_path):
    cases.unpack(release, name, tmp_path)
    assert reshard.verify(tmp_path / "out").ok
    assert named(reshard.verify(overwrite(tmp_path / "out", "embed", flip))) == [("values", "embed")]


def test_files_that_are_missing_short_or_changed_are_named(source, tmp_path):
    out = tmp_path / "out"
    reshard.convert(source, out, **TARGETS["hf"])
    weights.edit_config(out, rms_norm_eps=1e-5)
    (out / "generation_config.json").unlink()
    assert named(reshard.verify(out)) == [("changed", "config.json"), ("missing", "generation_config.json")]

    shard = min(out.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-8])
    printed = command(out)
    assert printed.exit_code == 1 and shard.name in printed.stdout
    shard.unlink()
    (out / "config.json").unlink()
    assert {("missing", shard.name), ("missing", "config.json")} <= {*named(reshard.verify(out))}


def test_without_a_record_it_only_scans(source, tmp_path):
    printed = command(source)
    assert printed.exit_code == 0 and "no reshard.json" in printed.stdout

    key = EXPERT.format(3, "up")
    weights.edit(source, lambda tensors: (tensors[key].zero_(), tensors["lm_head.weight"][7].fill_(torch.inf)))
    printed = command(source, "--json", "--report", tmp_path / "page.html")
    result = json.loads(printed.stdout)
    assert (printed.exit_code, result["ok"], result["record"]) == (1, False, None)
    assert {(one["kind"], one["tensor"]) for one in result["findings"]} == {
        ("zeros", "layers.1.experts.3.up"),
        ("not_finite", "head"),
    }
    page = (tmp_path / "page.html").read_text()
    assert "Scan: failed" in page and "Record: not run" in page and key in page

    assert command(source, "--accept", "zeros").exit_code == 1
    printed = command(source, "--accept", "zeros", "--accept", "not-finite")
    assert printed.exit_code == 0 and key in printed.stdout
    assert command(source, "--accept", "rope").exit_code == 2


def test_damage_that_the_record_accepts_is_listed_and_passes(source, tmp_path):
    weights.edit(source, lambda tensors: tensors[EXPERT.format(3, "up")].zero_())
    reshard.convert(source, tmp_path / "out", "hf", accept="zeros")
    result = reshard.verify(tmp_path / "out")
    assert (result.ok, result.accepted, named(result)) == (True, ["zeros"], [("zeros", "layers.1.experts.3.up")])

    weights.edit(tmp_path / "out", lambda tensors: tensors["lm_head.weight"].zero_())
    assert reshard.verify(tmp_path / "out").first_mismatch["tensor"] == "head"


def test_a_record_with_no_digests_says_so(source, tmp_path):
    weights.edit(source, lambda tensors: tensors["lm_head.weight"].zero_())
    reshard.convert(source, tmp_path / "out", "hf", verify="none")
    result = reshard.verify(tmp_path / "out")
    assert (named(result), result.record["digests"]) == ([("zeros", "head")], False)
    assert "no digests" in result.warnings[0]


def test_a_run_that_has_trained_on_is_not_held_to_our_iteration(source, tmp_path):
    run, tracker = tmp_path / "run", tmp_path / "run/latest_checkpointed_iteration.txt"
    reshard.convert(source, run, "megatron")
    (ours,) = run.glob("iter_*")
    tracker.write_text("500")
    assert ("changed", tracker.name) in named(reshard.verify(run))

    shutil.copytree(ours, run / "iter_0000500")
    overwrite(run, "embed", flip)
    for path in (run, run / "iter_0000500"):
        result = reshard.verify(path)
        assert (result.ok, result.record) == (True, None) and ours.name in result.warnings[0]
    assert reshard.verify(ours).ok
    overwrite(ours, "embed", flip)
    assert named(reshard.verify(ours)) == named(reshard.verify(run, iteration=1)) == [("values", "embed")]


def test_optimizer_state_is_audited_and_may_be_fresh(tmp_path):
    run, out = golden.unpack(WITH_STATE, tmp_path) / "torch_dist", tmp_path / "out"
    for moment in ("exp_avg", "exp_avg_sq"):
        overwrite(run, f"layers.0.attn.out#{moment}", lambda data: bytes(len(data)))
    reshard.convert(run, out, "megatron", tp=1)
    for moment in ("exp_avg", "exp_avg_sq"):
        overwrite(out, f"layers.0.attn.out#{moment}", lambda data: bytes(len(data)))
    (out / "reshard.json").unlink()
    assert reshard.convert(out, tmp_path / "again", "megatron").verify["ok"]

    overwrite(tmp_path / "again", "embed#exp_avg", flip)
    assert named(reshard.verify(tmp_path / "again")) == [("values", "embed#exp_avg")]
    assert reshard.verify(tmp_path / "again", optimizer="drop").ok

    overwrite(out, "embed#exp_avg_sq", lambda data: b"\xff" * 4)
    overwrite(out, "layers.0.attn.out#master", lambda data: bytes(len(data)))
    assert {*named(reshard.verify(out))} == {("not_finite", "embed#exp_avg_sq"), ("zeros", "layers.0.attn.out#master")}
    with pytest.raises(reshard.InputError, match="embed#exp_avg_sq"):
        reshard.convert(out, tmp_path / "kept", "megatron")
    assert reshard.convert(out, tmp_path / "dropped", "megatron", optimizer="drop").verify["ok"]


@pytest.mark.parametrize("name", ["peer_swift_qwen3_lora_tp2", "peer_swift_qwen3_moe_lora_tp2ep2"])
def test_an_adapter_is_held_to_its_record(name, tmp_path):
    folder, out = golden.unpack(name, tmp_path), tmp_path / "out"
    reshard.convert(folder / "hf", out, "peft", adapter=folder / "adapter")
    assert reshard.verify(out).ok
    data = bytearray((out / "adapter_model.safetensors").read_bytes())
    data[-4] ^= 1
    (out / "adapter_model.safetensors").write_bytes(data)
    found = named(reshard.verify(out))
    assert found[0] == ("changed", "adapter_model.safetensors")
    if "moe" not in name:  # each array is one logical tensor
        assert found[1][1].startswith("base_model.model.")


@pytest.mark.parametrize("dtype", ["keep", "fp8"])
def test_equal_experts_are_listed_and_pass(source, tmp_path, dtype):
    def change(tensors):
        for matrix in ("gate", "up", "down"):
            tensors[EXPERT.format(3, matrix)] = tensors[EXPERT.format(1, matrix)]
        tensors[EXPERT.format(2, "down")] = tensors[EXPERT.format(0, "down")]

    assert reshard.verify(source).equal_experts == []
    reshard.convert(weights.edit(source, change), tmp_path / "out", "hf", dtype=dtype)
    result = reshard.verify(tmp_path / "out")
    assert result.ok and result.equal_experts == [
        ["layers.1.experts.1", "layers.1.experts.3"],
        ["layers.1.experts.0.down", "layers.1.experts.2.down"],
    ]
    assert "layers.1.experts.1, layers.1.experts.3" in command(tmp_path / "out").stdout


@pytest.mark.parametrize(
    "flags",
    [
        "--level forward",
        "--tp 2",
        "--adapter x",
        "--layers 0",
        "--set a=1",
        "--from-master",
        "--prompt x",
        "--device cpu",
        "--verify-dtype bf16",
        "--dst-option a=b",
    ],
)
def test_an_option_that_needs_b_is_refused(original, flags):
    printed = command(original, *flags.split())
    assert printed.exit_code == 2 and f"{flags.split()[0]} is for comparing" in printed.stderr


@pytest.mark.parametrize("flags", ["--iteration 5", "--optimizer keep", "--mtp drop", "--rope-interleaved true"])
def test_an_option_that_does_not_fit_the_record_is_refused_and_is_no_finding(original, tmp_path, flags):
    reshard.convert(original, tmp_path / "out", "hf")
    assert command(tmp_path / "out", *flags.split()).exit_code == 2


@pytest.mark.parametrize("flags", ["--accept zeros", "--prompt x", "--device cpu", "--rope-interleaved true"])
def test_an_option_that_a_comparison_of_bytes_would_ignore_is_refused(original, flags):
    printed = command(original, original, *flags.split())
    assert printed.exit_code == 2 and flags.split()[0] in printed.stderr


def test_a_record_of_a_family_that_is_not_installed_is_no_finding(original, tmp_path, monkeypatch):
    def unknown(*arguments):
        raise NoFamilyError("There is no such family.")

    reshard.convert(original, tmp_path / "out", "hf")
    monkeypatch.setattr("reshard.formats.hf.read.described", unknown)
    with pytest.raises(reshard.InputError, match="'qwen3_moe' does"):
        reshard.verify(tmp_path / "out")


def test_an_unfinished_target_is_refused(source, tmp_path):
    weights.edit(source, lambda tensors: tensors["lm_head.weight"].zero_())
    with pytest.raises(reshard.InputError):
        reshard.convert(source, tmp_path / "out", "hf")
    assert command(tmp_path / "out").exit_code == 2


@pytest.mark.slow
def test_a_copy_in_a_bucket_is_audited(source, tmp_path, bucket):
    reshard.convert(source, tmp_path / "out", "megatron", tp=2)
    store = open_store(f"{bucket.url}/copy", bucket.options)
    for path, data in weights.contents(overwrite(tmp_path / "out", "embed", flip)).items():
        store.put(path, data)
    for url in (store.url, f"{store.url}/iter_0000001"):
        assert named(reshard.verify(url, src_options=bucket.options)) == [("values", "embed")]


@pytest.mark.slow
def test_movers_on_a_cluster_find_the_same(source, tmp_path):
    weights.edit(source, lambda tensors: tensors[EXPERT.format(3, "up")].zero_())
    with ray_cluster() as cluster:
        grow(cluster)
        with connect():
            with pytest.raises(reshard.InputError, match=r"zeros in layers\.1\.experts\.3\.up"):
                reshard.convert(source, tmp_path / "out", "hf", dtype="int4", executor="ray")
            reshard.convert(source, tmp_path / "out", "hf", dtype="int4", executor="ray", accept="zeros")
            result = reshard.verify(overwrite(tmp_path / "out", "embed", flip), executor="ray")
    assert named(result) == [("zeros", "layers.1.experts.3.up"), ("values", "embed")]
