"""A run's args and its run_config.yaml, read as one record."""

import pytest

from reshard.checkpoint.saved_run import Saver
from reshard.errors import InputError
from reshard.formats.megatron.args.saved_run import read_saved_run
from reshard.storage import open_store

RUN_CONFIG = "model: {_target_: a.Provider, num_layers: 3}\noptimizer: {bf16: true}\n"


def read(folder, args, run_config=None):
    if run_config is not None:
        (folder / "run_config.yaml").write_text(run_config)
    store = open_store(folder)
    return read_saved_run(store, store.files(), {"args": args})


def test_args_with_no_architecture_name_no_saver(tmp_path):
    run = read(tmp_path, {"model": "a/b"})
    assert run.saver is Saver.OTHER
    assert run.section("optimizer") == {}


def test_the_run_config_stands_in_for_args_with_no_architecture(tmp_path):
    args = {"seed": 1}
    run = read(tmp_path, args, RUN_CONFIG)
    assert run.saver is Saver.BRIDGE
    assert run.args.items() >= {"seed": 1, "num_layers": 3}.items()
    assert run.run_config_args == {}
    assert args == {"seed": 1}


def test_beside_full_args_it_is_kept_apart(tmp_path):
    run = read(tmp_path, {"num_layers": 2}, RUN_CONFIG)
    assert run.saver is Saver.MEGATRON_LM
    assert run.args == {"num_layers": 2}
    assert run.run_config_args["num_layers"] == 3
    assert run.section("optimizer") == {"bf16": True}


def test_a_damaged_one_is_refused_only_where_it_is_needed(tmp_path):
    run = read(tmp_path, {"num_layers": 2}, "model: [")
    assert run.run_config_args == {}
    with pytest.raises(InputError, match=r"run_config\.yaml"):
        run.section("optimizer")
    with pytest.raises(InputError, match=r"run_config\.yaml"):
        read(tmp_path, {}, "model: [")
