"""docs/walkthrough.md, run as it stands: each command must print the lines that the page shows for it."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

from tests.support import tiny
from tests.support.offline import ROOT
from tests.support.tokenizer import save_tokenizer

PAGE = (ROOT / "docs/walkthrough.md").read_text()
# Each block of commands, with the block that follows it. The first installs and downloads, and shows no output.
(INSTALL, _), *STEPS = re.findall(r"^```sh\n(.*?)^```\n(?:\n```\n(.*?)^```)?", PAGE, re.MULTILINE | re.DOTALL)
TEMPLATE = "{% for one in messages %}w1 {{ one.content }} w2 {% endfor %}{% if add_generation_prompt %}w1 {% endif %}"
MEASURED = r"\d+\.\d+(e-\d+)?|\d+e-\d+"
OF_THE_MODEL = r"[\d.]+ ([kMG]?B\b|tensors|layers|tokens)"


def tiny_model(folder):
    # megatron-core 0.16 cannot save a buffer that ends in padding, as one of smaller tensors may.
    sizes = {"hidden_size": 384, "intermediate_size": 384, "vocab_size": 384, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 64}
    tiny.save(folder, "llama", tie_word_embeddings=True, **sizes, **heads)
    save_tokenizer(folder, "w2", TEMPLATE)


def real_model(folder):
    (name,) = re.findall(r"^hf download (\S+)", INSTALL, re.MULTILINE)
    weights = huggingface_hub.try_to_load_from_cache(name, "model.safetensors")
    if not isinstance(weights, str):
        pytest.skip(f"{name} is not in the Hub's cache. make demo downloads it.")
    folder.symlink_to(Path(weights).parent)


def output_of(command, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "PET_MASTER_PORT": str(port),  # torchrun's --master-port
    }
    ended = subprocess.run(
        ["bash", "-ec", command], cwd=folder, env=os.environ | settings, capture_output=True, text=True
    )
    assert ended.returncode == 0, f"{command}{ended.stderr[-4000:]}"
    return ended.stdout.replace(str(folder), "…")


def missing_lines(shown, printed, unstable):
    """The page's lines that were not printed in that order, where whatever matches `unstable` may differ."""
    rest = iter(re.sub(unstable, "N", printed).splitlines())
    return [line for line in shown.splitlines() if re.sub(unstable, "N", line) not in rest]


def losses(text):
    return [float(loss) for loss in re.findall(r"^step \d+: loss (.*)", text, re.MULTILINE)]


@pytest.mark.slow
@pytest.mark.sample("tiny")
@pytest.mark.parametrize("model", ["tiny", "real"])
def test_the_page_runs_and_prints_what_it_shows(model, tmp_path):
    is_real = model == "real"
    folder = tmp_path / "out"
    folder.mkdir()
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (real_model if is_real else tiny_model)(folder / "smol")
    unstable = MEASURED if is_real else f"{OF_THE_MODEL}|{MEASURED}"
    trained = []
    for command, shown in STEPS:
        printed = output_of(command, folder)
        print(command + printed)
        assert shown and printed
        if is_real or "ask.py" not in command:  # a tiny model has no words for the answer
            assert missing_lines(shown, printed, unstable) == []
        trained += losses(printed)
    assert len(trained) == len(losses(PAGE)) and trained[-1] < trained[0]
    if is_real:
        assert trained == pytest.approx(losses(PAGE), abs=0.3)
        unmoved = f"torchrun ../examples/train.py --model smol --load mcore --steps {len(trained)}"
        assert trained == pytest.approx(losses(output_of(unmoved, folder)), abs=0.02)


@pytest.mark.parametrize("printed", ["step 1: loss 0.5\nstep 2: loss 0.4", "step 5: loss 0.4\nstep 4: loss 0.5", ""])
def test_a_run_that_starts_afresh_or_out_of_order_is_noticed(printed):
    shown = "step 4: loss 0.3\nstep 5: loss 0.2"
    assert missing_lines(shown, "step 4: loss 0.5\nother\nstep 5: loss 0.4", MEASURED) == []
    assert missing_lines(shown, printed, f"{OF_THE_MODEL}|{MEASURED}")
