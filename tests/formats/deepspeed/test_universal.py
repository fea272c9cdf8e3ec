"""The universal form of the steps that DeepSpeed saved, read with torch alone."""

import json
import pickle
import shutil
import sys
import types

import pytest
import torch

import reshard
from reshard.errors import InputError, StorageError
from reshard.run.checks import readback
from tests.formats.trainers import saves
from tests.support import weights

NAMES = [name for name in saves.NAMES if name.startswith("zero")]
STEP = "global_step1"
NORM = "model.norm.weight"
FROZEN = ["frozen_parameters"]
SCALERS = "deepspeed.runtime.fp16.loss_scaler"


class Anything:
    def __init__(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def scalers(monkeypatch):
    """Classes under DeepSpeed's names, so that an edited file keeps its loss scaler."""
    module = types.ModuleType(SCALERS)
    module.LossScaler = type("LossScaler", (), {"__module__": SCALERS})
    for name in ("deepspeed", SCALERS):
        monkeypatch.setitem(sys.modules, name, module)


class _WithoutDeepSpeed(pickle.Unpickler):
    def find_class(self, module, name):
        return Anything if module.startswith("deepspeed") and module != SCALERS else super().find_class(module, name)


def load(path):
    lenient = types.SimpleNamespace(__name__="pickle", Unpickler=_WithoutDeepSpeed, load=pickle.load)
    return torch.load(path, weights_only=False, pickle_module=lenient)


def tensor(folder, key, name):
    value = load(folder / STEP / "zero" / key / f"{name}.pt")
    return value["param"] if isinstance(value, dict) else value


def step_folder(save):
    return next(save.source.rglob(STEP))


def edit(save, pattern, change):
    for path in step_folder(save).glob(pattern):
        state = load(path)
        change(state)
        torch.save(state, path)


def convert(source, target, to="deepspeed", **options):
    return reshard.convert(source, target, to, executor="local", workers=1, **options)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_a_source_with_the_same_model_and_state(name, tmp_path):
    save = saves.unpack(name, tmp_path)
    out = tmp_path / "out"
    convert(save.source, out, accept=FROZEN if "frozen" in name else [])
    assert [(out / tracker).read_text() for tracker in ("latest", "latest_universal")] == [STEP, STEP]
    assert torch.equal(tensor(out, NORM, "fp32"), weights.load(save.twin)[NORM])
    assert reshard.inspect(out).optimizer["kind"] == "universal"
    assert reshard.verify(save.source, out, optimizer="keep").ok
    convert(out, tmp_path / "hf", "hf")
    weights.assert_same(tmp_path / "hf", save.twin)


@pytest.mark.parametrize("name", ["zero2_llama_aligned", "zero2_qwen3_moe"])
def test_the_moments_are_where_deepspeeds_own_map_says(name, tmp_path):
    """Stage 2 records each rank's fragment of each parameter. reshard does not read that."""
    save = saves.unpack(name, tmp_path)
    convert(save.source, tmp_path / "out")
    ranks = [load(path)["optimizer_state_dict"] for path in sorted(step_folder(save).glob("*optim_states.pt"))]
    fragments = {}
    for rank in ranks:
        for number, mapping in enumerate(rank["param_slice_mappings"]):
            for key, at in mapping.items():
                for role in ("exp_avg", "exp_avg_sq"):
                    vector = rank["base_optimizer_state"]["state"][number][role]
                    fragments.setdefault((key, role), []).append(vector[at.start : at.start + at.numel])
    assert len(fragments) > 40
    for (key, role), parts in fragments.items():
        assert torch.equal(tensor(tmp_path / "out", key, role).flatten(), torch.cat(parts)), key


def test_the_models_file_keeps_all_but_the_parameters(tmp_path):
    save = saves.unpack("zero2_llama_frozen_tied", tmp_path)
    added = {"seen": {3, 4}, "best": torch.tensor([0.5, 2.0]), "blob": b"\xff"}
    edit(save, "*model_states.pt", lambda state: state.update(added))
    convert(save.source, tmp_path / "out", accept=FROZEN)
    before, after = (
        load(folder / "mp_rank_00_model_states.pt") for folder in (step_folder(save), tmp_path / "out" / STEP)
    )
    for name in ("module", "frozen_param_fragments"):
        emptied = after.pop(name)
        assert list(emptied) == list(before.pop(name))
        assert {(one.dtype, one.numel()) for one in emptied.values()} == {(torch.bfloat16, 0)}
    assert repr(after) == repr(before)


def test_a_models_file_that_cannot_be_emptied_is_copied(tmp_path):
    save = saves.unpack("zero2_qwen3_moe", tmp_path)
    path = step_folder(save) / "mp_rank_00_model_states.pt"
    torch.save(load(path), path, pickle_protocol=4)
    convert(save.source, tmp_path / "out")
    assert (tmp_path / "out" / STEP / path.name).read_bytes() == path.read_bytes()


def as_trainer_saves(save):
    folder = step_folder(save).parent
    files = {name: name.encode() for name in ("training_args.bin", "scheduler.pt", "rng_state_1.pth", "mine.pt")}
    files["trainer_state.json"] = b'{"global_step": 1}'
    for name, data in files.items():
        (folder / name).write_bytes(data)
    shutil.copy(save.twin / "model.safetensors", folder)
    return folder, files


def test_trainers_files_go_along(tmp_path):
    save = saves.unpack("zero2_llama_aligned", tmp_path)
    folder, files = as_trainer_saves(save)
    with pytest.raises(InputError, match="global_stepN"):
        convert(folder, tmp_path / "out")
    result = convert(folder / STEP, tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_bytes() for name in files} == files
    dropped = json.loads((tmp_path / "out/reshard.json").read_text())["dropped"]
    assert not files.keys() & {name for rule in dropped.values() for name in rule["keys"]}
    assert not (tmp_path / "out/model.safetensors").exists()
    assert any("model.safetensors" in warning for warning in result.warnings)
    assert weights.config(tmp_path / "out") == weights.config(folder)
    convert(tmp_path / "out", tmp_path / "again")
    assert {name: (tmp_path / "again" / name).read_bytes() for name in files} == files


def test_a_model_with_no_family_goes_by_its_keys(tmp_path):
    save = saves.unpack("zero3_llama_frozen_tied", tmp_path)
    weights.edit_config(step_folder(save).parent, model_type="unheard_of", architectures=["UnheardOf"])
    convert(save.source, tmp_path / "out", accept=FROZEN)
    assert reshard.inspect(tmp_path / "out").family is None
    assert torch.equal(tensor(tmp_path / "out", NORM, "fp32"), weights.load(save.twin)[NORM])
    assert tensor(tmp_path / "out", NORM, "exp_avg_sq").any()


def test_a_tag_of_the_users_gives_way_to_the_step(tmp_path):
    save = saves.unpack("zero2_qwen3_moe", tmp_path)
    step_folder(save).rename(save.source / "best")
    (save.source / "latest").write_text("best")
    convert(save.source, tmp_path / "out")
    assert (tmp_path / "out/latest_universal").read_text() == STEP


def test_an_interrupted_job_resumes(tmp_path, monkeypatch):
    save = saves.unpack("zero3_qwen3_moe", tmp_path)

    def die(*arguments):
        raise StorageError("gone")

    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(readback, "read_back", die)
        convert(save.source, tmp_path / "out")
    assert not list((tmp_path / "out").glob("latest*"))
    assert convert(save.source, tmp_path / "out").resumed_bytes > 0
    assert reshard.verify(save.source, tmp_path / "out", optimizer="keep").ok


@pytest.mark.slow
def test_from_a_bucket_to_a_bucket(bucket, tmp_path):
    save = saves.unpack("zero2_qwen3_moe", tmp_path)
    source = bucket.upload(save.source, "run")
    convert(source, f"{bucket.url}/out", src_options=bucket.options, dst_options=bucket.options)
    convert(save.source, tmp_path / "local")
    assert weights.contents(bucket.download("out", tmp_path / "out") / STEP) == weights.contents(
        tmp_path / "local" / STEP
    )


def test_a_target_in_which_deepspeed_has_saved_is_not_replaced(tmp_path):
    save = saves.unpack("zero2_qwen3_moe", tmp_path)
    convert(save.source, tmp_path / "out")
    shutil.copytree(step_folder(save), tmp_path / "out/global_step9")
    with pytest.raises(InputError, match="global_step9"):
        convert(saves.unpack("zero3_qwen3_moe", tmp_path).source, tmp_path / "out", overwrite=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "bf16"}, "Leave out --dtype"),
        ({"tp": 2}, "--tp"),
        ({"optimizer": "drop"}, "use --to hf"),
        ({"layers": "0"}, "cannot be edited"),
    ],
    ids=str,
)
def test_what_a_universal_checkpoint_cannot_be_is_refused(options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        convert(saves.unpack("zero2_qwen3_moe", tmp_path).source, tmp_path / "out", **options)


def test_an_adapters_state_is_refused(tmp_path):
    source = next(saves.field("zero3_lora", tmp_path).rglob("global_step*"))
    with pytest.raises(InputError, match="adapter"):
        convert(source, tmp_path / "out")


def first_state(saved):
    return saved["optimizer_state_dict"]["base_optimizer_state"]["state"][0]


FAULTS = {
    "is at step 2": lambda saved: first_state(saved)["step"].add_(1),
    "not Adam's state": lambda saved: first_state(saved).pop("exp_avg_sq"),
    "a moment of the shape": lambda saved: first_state(saved).update(exp_avg=torch.zeros(3)),
    "elastic_checkpoint": lambda saved: saved["optimizer_state_dict"].update(base_optimizer_state=[]),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_rank_whose_state_does_not_fit_is_refused(words, tmp_path):
    save = saves.unpack("zero2_qwen3_moe", tmp_path)
    edit(save, "*pp_rank_1_*optim_states.pt", FAULTS[words])
    with pytest.raises(InputError, match=words):
        convert(save.source, tmp_path / "out")
    assert reshard.plan(save.source, "hf").optimizer["kept"] is False


def test_state_in_16_bits_is_refused_for_what_it_is(tmp_path):
    def narrow(saved):
        optimizer = saved["optimizer_state_dict"]
        masters = optimizer["single_partition_of_fp32_groups"]
        masters[:] = [vector.bfloat16() for vector in masters]
        for state in optimizer["base_optimizer_state"]["state"].values():
            state.update({name: state[name].bfloat16() for name in ("exp_avg", "exp_avg_sq")})

    save = saves.unpack("zero2_qwen3_moe", tmp_path)
    edit(save, "*optim_states.pt", narrow)
    with pytest.raises(InputError, match=r"exp_avg of .* is bf16.* use --to hf"):
        convert(save.source, tmp_path / "out")


def test_damage_to_a_universal_checkpoint_shows(tmp_path):
    save = saves.unpack("zero2_qwen3_moe", tmp_path)
    out = tmp_path / "out"
    convert(save.source, out)
    folder = out / STEP / "zero" / NORM
    torch.save({"param": tensor(out, NORM, "exp_avg") * 2}, folder / "exp_avg.pt")
    assert reshard.verify(save.source, out).first_mismatch["tensor"] == "norm#exp_avg"
    torch.save(torch.tensor(5.0), folder / "step.pt")
    with pytest.raises(InputError, match="one group are at the steps"):
        reshard.plan(out, "deepspeed")
    (folder / "fp32.pt").unlink()
    with pytest.raises(InputError, match=f"lacks.*{NORM}"):
        reshard.inspect(out)


@pytest.mark.parametrize("name", ["zero2_llama_frozen_tied", "zero3_llama_frozen_tied"])
def test_frozen_parameters_are_refused_until_accepted(name, tmp_path):
    save = saves.unpack(name, tmp_path)
    with pytest.raises(InputError, match=r"loads no frozen parameter.*--accept frozen_parameters"):
        convert(save.source, tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*"))
    assert convert(save.source, tmp_path / "out", accept=FROZEN).accepted == FROZEN
