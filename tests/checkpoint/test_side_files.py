"""Which files travel with a model, and that those that do not are named."""

import json
import os

import pytest

import reshard
from reshard.checkpoint import side_files
from reshard.sources.other_weights import COPIES
from tests.support import golden, tiny, weights

RELEASED = """
    README.md LICENSE NOTICE USE_POLICY.md merges.txt params.json recipe.yaml modeling_x.py chat_template.jinja
    figures/benchmark.png inference/configs/config_671B.json trainer_state.json examples/logs.md
""".split()  # noqa: SIM905
LEFT = """
    runs/Jan01/events.out.tfevents.1.host events.out.tfevents.2.host wandb/latest/config.yaml train.log nohup.out
    checkpoint-500/tokenizer.json logging.jsonl slurm-1.out consolidated.safetensors.aria2
""".split()  # noqa: SIM905
MODELOPT = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}


@pytest.fixture
def llama(tmp_path):
    return golden.unpack("llama_tp2pp2", tmp_path)


def put(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def dropped(target, rule):
    return weights.config(target, "reshard.json")["dropped"][rule]["keys"]


@pytest.mark.parametrize("through_like", [False, True])
def test_logs_stay_behind_and_a_releases_files_do_not(llama, tmp_path, through_like):
    put(llama / "hf", RELEASED + LEFT)
    source, options = ("torch_dist", {"like": llama / "hf"}) if through_like else ("hf", {})
    result = reshard.convert(llama / source, tmp_path / "out", "hf", **options)
    assert weights.contents(tmp_path / "out").keys() & {*RELEASED, *LEFT} == {*RELEASED}
    assert dropped(tmp_path / "out", side_files.LEFTOVERS) == sorted(LEFT)
    assert COPIES not in result.dropped


@pytest.mark.parametrize("through_like", [False, True])
def test_a_large_file_is_streamed(llama, tmp_path, through_like, monkeypatch):
    monkeypatch.setattr(side_files, "MAX_SIZE", 1 << 20)
    data = os.urandom(9 << 20)
    (llama / "hf/demo.mp4").write_bytes(data)
    read_whole = []
    as_bytes = side_files.Carried.__bytes__
    monkeypatch.setattr(side_files.Carried, "__bytes__", lambda file: read_whole.append(file.path) or as_bytes(file))
    source, options = ("torch_dist", {"like": llama / "hf"}) if through_like else ("hf", {})
    reshard.convert(llama / source, tmp_path / "mcore", "megatron", **options)
    assert not reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf").warnings
    assert (tmp_path / "out/demo.mp4").read_bytes() == data
    assert read_whole and not any(path.endswith("demo.mp4") for path in read_whole)


def test_a_config_that_is_too_large_is_not_called_missing(llama):
    os.truncate(llama / "hf/config.json", side_files.MAX_SIZE + 1)
    with pytest.raises(reshard.InputError, match="past the limit of 256 MiB"):
        reshard.inspect(llama / "hf")


@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_modelopts_file_stays_away_from_plain_weights(llama, tmp_path, to):
    (llama / "hf/hf_quant_config.json").write_text(json.dumps(MODELOPT))
    reshard.convert(llama / "torch_dist", tmp_path / "out", to, like=llama / "hf")
    assert not list((tmp_path / "out").rglob("hf_quant_config.json"))
    assert dropped(tmp_path / "out", side_files.OTHER_QUANTISATION) == ["hf_quant_config.json"]


def test_such_files_go_on_only_with_the_quantisation_that_they_came_with(tmp_path):
    names, plain, fp8 = (
        {"hf_quant_config.json", "recipe.yaml"},
        tiny.save(tmp_path / "plain", "llama"),
        tmp_path / "fp8",
    )
    put(plain, ["hf_quant_config.json"])
    reshard.convert(plain, fp8, "hf", dtype="fp8")
    assert not (fp8 / "hf_quant_config.json").exists()
    put(fp8, names)
    for dtype, kept in [("keep", names), ("bf16", set())]:
        reshard.convert(fp8, tmp_path / dtype, "hf", dtype=dtype)
        assert weights.contents(tmp_path / dtype).keys() & names == kept
