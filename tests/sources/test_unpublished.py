"""A target is no source until its conversion has published it."""

import json
import shutil
import subprocess
import sys

import pytest

import reshard
from reshard.formats.registry import is_entry_file
from reshard.run.checks.preview import Preview
from reshard.sources.detect import open_checkpoint
from reshard.storage import open_store
from tests.support import golden, weights

FORMATS = ["hf", "megatron", "megatron-legacy", "nanotron"]
FAILURE = {"level": "forward", "ok": False, "first_mismatch": {"message": "Layer 0 differs \x1b[2J."}}


@pytest.fixture(scope="module")
def hf(tmp_path_factory):
    return golden.unpack("nanotron_llama_tp2", tmp_path_factory.mktemp("golden")) / "hf"


def claim(target, **job):
    (target / ".reshard").mkdir(exist_ok=True)
    (target / ".reshard/claim-000001.json").write_text(json.dumps(job))


def withdraw(target):
    """Leave the target as it is before it is published, and return the files that are still to come."""
    pending = {p: d for p, d in weights.contents(target).items() if is_entry_file(p) and p != "model.safetensors"}
    for path in pending:
        (target / path).unlink()
    claim(target)
    return pending


def ways_in(target, hf):
    yield target, {}
    yield target, {"like": hf}
    yield target, {"iteration": 1}
    if (target / "iter_0000001").exists():
        yield target / "iter_0000001", {"like": hf}
        (target.parent / "link").symlink_to(target / "iter_0000001")
        yield target.parent / "link", {}
        (target.parent / "link").unlink()


@pytest.mark.parametrize("to", FORMATS)
def test_only_the_read_back_opens_it(hf, tmp_path, to):
    target = tmp_path / "out"
    reshard.convert(hf, target, to)
    pending = withdraw(target)
    weights.edit_config(target, "reshard.json", verify=FAILURE)
    for path, options in ways_in(target, hf):
        with pytest.raises(reshard.InputError, match=r"forward check failed: Layer 0 differs.*--verify bytes"):
            reshard.inspect(path, **options)
    assert open_checkpoint(Preview(open_store(target), pending)).format == to
    (target / "reshard.json").unlink()
    for path, options in ways_in(target, hf):
        with pytest.raises(reshard.InputError, match="unfinished conversion"):
            reshard.inspect(path, **options)
    assert open_checkpoint(Preview(open_store(target), pending)).format == to


def test_the_failure_is_printed_as_text_even_from_a_copy_without_the_journal(hf, tmp_path):
    reshard.convert(hf, tmp_path / "out", "hf")
    withdraw(tmp_path / "out")
    shutil.rmtree(tmp_path / "out/.reshard")
    weights.edit_config(tmp_path / "out", "reshard.json", verify=FAILURE)
    ran = subprocess.run([sys.executable, "-m", "reshard", "inspect", tmp_path / "out"], capture_output=True, text=True)
    assert ran.returncode == 2
    assert "the forward check failed: Layer 0 differs \\x1b[2J. To publish" in ran.stderr


@pytest.mark.parametrize("to", FORMATS)
def test_a_published_one_opens_while_it_is_being_replaced_or_after_a_later_failure(hf, tmp_path, to):
    target = tmp_path / "out"
    reshard.convert(hf, target, to)
    shutil.copytree(target, tmp_path / "next")
    claim(target, files=list(weights.contents(target)))
    (tmp_path / "next").rename(target / ".reshard/next")
    weights.edit_config(target, "reshard.json", verify=FAILURE)
    for path in [target, *target.glob("iter_*")]:
        assert reshard.inspect(path).format == to


def test_the_iteration_that_will_replace_a_published_one(hf, tmp_path):
    target = tmp_path / "out"
    reshard.convert(hf, target, "megatron-legacy")
    for name in ("iter_0000002", "iter_0000003"):
        shutil.copytree(target / "iter_0000001", target / name)
    claim(target, files=["iter_0000002/mp_rank_00/model_optim_rng.pt"])
    with pytest.raises(reshard.InputError, match="unfinished conversion"):
        reshard.inspect(target, iteration=2)
    assert reshard.inspect(target / "iter_0000003").complete
