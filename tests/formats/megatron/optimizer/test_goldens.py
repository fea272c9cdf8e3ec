"""Two checkpoints of one step, which Megatron-LM saved in flat buckets and by name."""

import argparse
import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import yaml

import reshard
from reshard.containers import dcp
from reshard.formats.megatron.torch_dist.read import common_state
from reshard.run.mover import move
from reshard.storage import open_store
from reshard.storage.local import LocalStore
from tests.formats.megatron.optimizer import precise, saved

BUCKET = "optimizer.distributed.dp_group_idx_{}."
# Where the bucket holds the two layers' norms before attention, and the second layer's fc2.
NORMS, FC2 = ((10240,), (16640,)), (3904,)
LAYOUTS = [{}, {"pp": 2}, {"tp": 4, "pp": 2}]


def refused(source, tmp_path, words, to="megatron", **options):
    with pytest.raises(reshard.InputError, match=f"{words}.*--optimizer drop"):
        saved.convert(source, tmp_path / "out", to, verify="none", **options)
    assert not list((tmp_path / "out").rglob("*"))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("source", ["flat", "named"])
def test_both_give_the_state_that_megatron_saved_by_name(source, layout, named, request, tmp_path):
    result = saved.convert(request.getfixturevalue(source), tmp_path / "out", **layout)
    saved.assert_same_state(tmp_path / "out", named)
    assert "optimizer state" not in result.dropped and "RNG state" in " ".join(result.warnings)
    padding = 2 if layout.get("tp") == 4 else 0  # TP 4 pads to as many rows as the run's TP 2, so they are kept
    assert result.verify["bytes"]["tensors"] == 4 * (21 + padding)


def test_the_common_state_loads_as_data_and_equals_megatrons(flat, named, tmp_path):
    saved.convert(flat, tmp_path / "out", pp=2)
    with torch.serialization.safe_globals([argparse.Namespace]):
        ours = torch.load(saved.folder(tmp_path / "out") / "common.pt", weights_only=True)
    store = open_store(saved.folder(named))
    theirs = common_state(store, store.files(), dcp.read_index(store, store.files()))  # it names 0.21's classes
    for key in ("optimizer", "opt_param_scheduler", "iteration"):
        assert ours[key] == theirs[key]
    config = yaml.safe_load((saved.folder(tmp_path / "out") / "run_config.yaml").read_text())
    assert config["checkpoint"]["save_optim"] and not ours["args"].no_save_optim


def test_a_cast_leaves_the_state_alone(flat, named, tmp_path):
    saved.convert(flat, tmp_path / "out", dtype="fp16")
    saved.assert_same_state(tmp_path / "out", named)
    assert saved.tensors(tmp_path / "out")["output_layer.weight"].dtype == torch.float16
    assert "--fp16" in reshard.args(tmp_path / "out").flags


@pytest.mark.parametrize("options", [{"to": "hf"}, {"to": "megatron", "optimizer": "drop"}, None], ids=str)
def test_a_drop_is_stated_and_fetches_no_state(options, flat, tmp_path, monkeypatch):
    state = [place for item, place in saved.index(flat).storage_data.items() if item.fqn.startswith("optimizer.")]
    reads, read_into = [], LocalStore.read_into

    def watched(store, path, offset, into, *rest):
        reads.append((store.url, path, offset, offset + len(into)))
        return read_into(store, path, offset, into, *rest)

    monkeypatch.setattr(LocalStore, "read_into", watched)
    result = saved.convert(flat, tmp_path / "out", **options) if options else reshard.inspect(flat)
    assert result.dropped["optimizer state"] == 12
    ranges = [read[1:] for read in reads if read[0] == str(saved.folder(flat))]
    assert ranges
    for path, start, stop in ranges:
        assert not any(p.relative_path == path and start < p.offset + p.length and p.offset < stop for p in state)


def test_the_plan_states_what_the_conversion_reads_and_writes(flat, tmp_path):
    plan, result = reshard.plan(flat, "megatron", pp=2), saved.convert(flat, tmp_path / "out", pp=2)
    assert (plan.read_bytes, plan.write_bytes) == (result.read_bytes, result.write_bytes)
    assert plan.optimizer == {"name": "Adam", "kind": "dp_reshardable", "bytes": 2 * 3 * 20544 * 4, "kept": True}
    assert reshard.plan(flat, "hf").optimizer["kept"] is False


@pytest.mark.parametrize("command", [["inspect"], ["plan", "--to", "hf", "--optimizer", "drop"]], ids=str)
def test_the_commands_show_its_kind_and_size(command, flat):
    done = subprocess.run([sys.executable, "-m", "reshard", *command, flat], capture_output=True, text=True, check=True)
    assert "dp_reshardable, 493 kB" in done.stdout


def test_a_master_weight_that_is_not_the_models_is_refused(flat, tmp_path):
    saved.edit_chunk(flat, (BUCKET.format(1), ".param"), FC2, lambda chunk: chunk.index_fill(0, torch.tensor(500), 9))
    refused(flat, tmp_path, r"decoder.layers.1.mlp.linear_fc2.weight' does not round to it \(1 of 1056")
    with pytest.raises(reshard.InputError, match="does not round"):
        saved.convert(flat, tmp_path / "out", "hf", from_master=True)
    assert saved.convert(flat, tmp_path / "out", "hf").verify["ok"]


def test_parameters_in_another_order_are_refused(flat, tmp_path):
    key = (BUCKET.format(0), ".param")
    first = saved.edit_chunk(flat, key, NORMS[0], lambda chunk: chunk)
    second = saved.edit_chunk(flat, key, NORMS[1], lambda chunk: first)
    saved.edit_chunk(flat, key, NORMS[0], lambda chunk: second)
    refused(flat, tmp_path, "1.input_layernorm.weight' does not round to it")


def test_parameters_that_cannot_be_told_apart_are_refused(flat, tmp_path):
    for layer in (0, 1):
        saved.edit_chunk(flat, (BUCKET.format(0), ".param"), NORMS[layer], torch.ones_like)
        saved.edit_chunk(flat, ("decoder.", "qkv.layer_norm_weight"), (layer, 0), torch.ones_like)
    refused(flat, tmp_path, "layers.1.attn_norm and layers.0.attn_norm cannot be told apart")


def _without(words):
    return lambda entries: [entries.pop(key) for key in list(entries) if words in key]


def _renamed_role(entries):
    """As if it were SGD's. The chunks go with the old name, so this one has none."""
    key = next(key for key in entries if ".exp_avg_sq" in key)
    entries[key.replace("exp_avg_sq", "square_avg")] = entry = entries.pop(key)
    entry.chunks.clear()


def _lost_chunk(entries):
    next(entry for key, entry in entries.items() if ".exp_avg_sq" in key and len(entry.chunks) > 1).chunks.pop()


@pytest.mark.parametrize(
    ("source", "damage", "words"),
    [
        ("flat", _without("dp_group_idx_1.gbuf"), "do not fit"),
        ("flat", _without(".exp_avg_sq"), "master and exp_avg for embed, which is not Adam's"),
        ("flat", _without(".optimizer/"), "need one step"),
        ("flat", _renamed_role, "no part of an optimizer's state"),
        ("named", _renamed_role, "no part of an optimizer's state"),
        ("named", _without("exp_avg.output_layer"), "master and exp_avg_sq for head, which is not Adam's"),
        ("named", _lost_chunk, "is incomplete"),
    ],
)
def test_damaged_state_is_refused_but_the_weights_are_not(source, damage, words, named, request, tmp_path):
    source = request.getfixturevalue(source)
    saved.edit_index(source, damage)
    refused(source, tmp_path, words)
    assert saved.convert(source, tmp_path / "out", optimizer="drop").verify["ok"]
    checked = reshard.verify(source, source, executor="local")
    assert checked.ok and "cannot be compared" in checked.warnings[0]


@pytest.mark.parametrize(("true", "newline"), [("true", "\n"), ("true", "\r\n"), ("True  # edited", "\n")])
def test_master_weights_are_not_taken_for_remainders(named, tmp_path, true, newline):
    """Transformer Engine before 2.1 keeps whole masters, whatever the settings say."""
    config = saved.folder(named) / "run_config.yaml"
    config.write_text(config.read_text().replace("aware_optimizer: false", f"aware_optimizer: {true}"), newline=newline)
    result = saved.convert(named, tmp_path / "out")
    saved.assert_same_state(tmp_path / "out", named)
    assert any("resume without --use-precision-aware-optimizer" in warning for warning in result.warnings)
    assert "--use-precision-aware-optimizer" not in reshard.args(tmp_path / "out").flags


def _with_no_word_of_precision(run):
    config = saved.folder(run) / "run_config.yaml"
    assert "aware_optimizer: false" in config.read_text()
    config.write_text(config.read_text().replace("aware_optimizer: false", "aware_optimizer: null"))


def _edit_masters(run, words, change):
    for key, entry in saved.index(run).state_dict_metadata.items():
        if key.startswith(f"{saved.STATE}param.") and words in key:
            for chunk in entry.chunks:
                saved.edit_chunk(run, (key, key), tuple(chunk.offsets), change)


def _zero_the_tables(run):
    """Each chunk of their masters, but for its last row."""
    for table in ("word_embeddings", "output_layer"):
        _edit_masters(run, table, lambda chunk: chunk.index_fill(0, torch.arange(len(chunk) - 1), 0))


def test_remainders_of_zero_are_not_taken_for_master_weights(named, tmp_path):
    """A row that training has not moved has these, such as that of a token which never came."""
    _with_no_word_of_precision(named)
    _edit_masters(named, "", lambda chunk: torch.full_like(chunk, 3))
    _zero_the_tables(named)
    expected = precise.masters(named, "remainders")
    saved.convert(named, tmp_path / "out", from_master=True)
    found = saved.tensors(tmp_path / "out")
    assert [key for key in expected if not torch.equal(found[key][:301], expected[key][:301])] == []


def test_master_weights_of_zero_are_not_taken_for_remainders(named, tmp_path):
    _with_no_word_of_precision(named)
    _zero_the_tables(named)
    saved.convert(named, tmp_path / "out")
    saved.assert_same_state(tmp_path / "out", named)


def test_the_loss_of_fp8s_history_must_be_accepted(named, tmp_path):
    config = saved.folder(named) / "run_config.yaml"
    config.write_text(config.read_text().replace(" fp8: null", " fp8: hybrid"))
    with pytest.raises(reshard.InputError, match="--accept fp8_history"):
        saved.convert(named, tmp_path / "out")
    assert saved.convert(named, tmp_path / "out", accept="fp8_history").accepted == ["fp8_history"]
    assert not saved.convert(named, tmp_path / "weights", optimizer="drop").differences
    config.write_text(config.read_text().replace("fp8_recipe: delayed", "fp8_recipe: blockwise"))
    assert not saved.convert(named, tmp_path / "blockwise").differences


def test_keep_is_refused_where_it_cannot_be_honoured(flat, tmp_path):
    refused(flat, tmp_path, "Rank files", "megatron-legacy")
    refused(flat, tmp_path, "Only .*--to megatron", "hf", optimizer="keep")
    refused(flat.parent / "hf", tmp_path, "has none", optimizer="keep")
    saved.convert(flat, tmp_path / "fp8", "hf", dtype="fp8")
    refused(tmp_path / "fp8", tmp_path, "dequantised", optimizer="keep")


def test_keep_is_refused_with_a_lora_merge(flat, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 2}))
    module = "base_model.model.model.layers.0.mlp.down_proj"
    factors = {f"{module}.lora_A.weight": torch.ones(2, 88), f"{module}.lora_B.weight": torch.ones(24, 2)}
    safetensors.torch.save_file(factors, adapter / "adapter_model.safetensors")
    refused(flat, tmp_path, "LoRA merge", adapter=adapter)
    assert saved.convert(flat, tmp_path / "out", adapter=adapter, optimizer="drop").verify["ok"]


def test_a_finished_target_is_not_taken_for_one_with_the_other_choice(flat, tmp_path):
    saved.convert(flat, tmp_path / "out", optimizer="drop")
    with pytest.raises(reshard.InputError, match="optimizer"):
        saved.convert(flat, tmp_path / "out")


def test_state_that_is_written_wrongly_fails_the_read_back(flat, tmp_path, monkeypatch):
    view = move._view

    def misplaced(buffer, fill, piece):
        return view(buffer, fill, piece)[:: -1 if piece.tensor == "layers.1.mlp.up#exp_avg" else 1]

    monkeypatch.setattr(move, "_view", misplaced)
    with pytest.raises(reshard.MismatchError, match=r"layers\.1\.mlp\.up#exp_avg differs"):
        saved.convert(flat, tmp_path / "out")


def test_verify_compares_the_state_where_both_have_it(flat, named):
    assert reshard.verify(flat, named, executor="local").bytes["tensors"] == 4 * 21
    saved.edit_chunk(flat, (BUCKET.format(0), ".exp_avg_sq"), FC2, lambda chunk: chunk * 2)
    assert reshard.verify(flat, named, executor="local").first_mismatch["tensor"] == "layers.1.mlp.down#exp_avg_sq"
    assert reshard.verify(flat, named, executor="local", optimizer="drop").ok
    assert reshard.verify(flat, flat.parent / "hf", executor="local").ok


def test_verify_compares_the_progress(flat, named):
    path = saved.folder(named) / "train_state.pt"
    torch.save(torch.load(path) | {"consumed_train_samples": torch.tensor(64)}, path)
    assert "differs in its samples" in reshard.verify(flat, named, executor="local").first_mismatch["message"]


def test_from_master_exports_the_fp32_values(flat, named, tmp_path):
    """The run had a learning rate of 0, so the low bits that only a master weight holds are planted."""
    before = saved.edit_chunk(flat, (BUCKET.format(1), ".param"), FC2, lambda chunk: chunk * (1 + 2**-12))
    result = saved.convert(flat, tmp_path / "out", "hf", from_master=True, like=flat.parent / "hf")
    ours = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    twin = safetensors.torch.load_file(flat.parent / "hf/model.safetensors")
    wanted = {name: tensor.float() for name, tensor in twin.items()}
    wanted["model.layers.1.mlp.down_proj.weight"][:, 44:] = (before * (1 + 2**-12)).view(24, 44)
    torch.testing.assert_close(ours, wanted, rtol=0, atol=0)
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float32"
    assert result.dropped["optimizer state"]
    assert reshard.verify(flat, tmp_path / "out", executor="local", from_master=True).ok
    assert not reshard.verify(flat, tmp_path / "out", executor="local").ok
    with pytest.raises(reshard.InputError, match="--from-master needs"):
        saved.convert(flat.parent / "hf", tmp_path / "none", "hf", from_master=True)


def test_args_resume_only_what_megatron_can_load(flat, named, tmp_path):
    def resuming(checkpoint, **layout):
        wanted = {"--use-distributed-optimizer", "--no-load-optim", "--no-load-rng"}
        return wanted.intersection(reshard.args(checkpoint, **layout).flags)

    saved.convert(flat, tmp_path / "out", pp=2)
    assert resuming(flat) == {"--use-distributed-optimizer"}
    assert resuming(flat, pp=2) == {"--no-load-optim", "--no-load-rng"}
    assert resuming(named, pp=2) == resuming(tmp_path / "out") == {"--use-distributed-optimizer", "--no-load-rng"}
