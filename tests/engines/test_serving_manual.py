"""The commands and the script of docs/serving.md, run as they stand but for the names of the models."""

import json
import re
import shlex

import pytest
import torch

import reshard
from tests.engines import reference
from tests.engines.serving import trained
from tests.support.offline import ROOT

PAGE = (ROOT / "docs/serving.md").read_text()


def blocks(language, published, first, second):
    text = PAGE.replace("Qwen/Qwen3-235B-A22B", str(published)).replace("\\\n", "")
    text = text.replace("s3://runs/qwen3/iter_0004000", str(first)).replace("s3://runs/qwen3/iter_0005000", str(second))
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def two_steps(model, folder, dtype, loader):
    """The published model, two runs, and transformers' logits for the export of each."""
    published = folder / "published"
    reshard.convert(model, published, "hf", dtype=dtype, loader=loader)
    runs = []
    logits = []
    for number in (1, 2):
        step = folder / f"step{number}"
        reshard.convert(trained(model, step / "hf", number), step / "run", "megatron", tp=2)
        reshard.convert(step / "run", step / "export", "hf", like=published, dtype="like", loader=loader)
        reshard.convert(step / "export", step / "values", "hf", dtype="fp32")
        runs.append(step / "run")
        logits.append(reference.logits(step / "values"))
    return published, runs, logits


def request_of(line):
    words = shlex.split(line)
    (url,) = [word for word in words if word.startswith("localhost")]
    return [url.removeprefix("localhost:8000"), json.loads(words[-1]) if "--json" in words else {}]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.sample("1")
def test_vllm_serve_starts_from_a_run_and_moves_to_another_step(ranks, vllm, wide, tmp_path):
    published, runs, logits = two_steps(wide("qwen3_moe"), tmp_path, "keep", "vllm")
    start, update = blocks("sh", published, *runs)
    setting, *words = shlex.split(start)
    update = [request_of(line) for line in update.splitlines()]
    pause, begin, _, finish, resume = update
    refused = ["/update_weights", {"update_info": {"source": str(wide("qwen3"))}}]
    greedy = {"max_tokens": 1, "temperature": 0, "return_token_ids": True}
    lengths = range(9, 17)
    ask = ["/v1/completions", {"prompt": [reference.PROMPT[:length] for length in lengths], **greedy}]
    requests = [ask, pause, begin, refused, begin, finish, resume, ask, *update, ask]
    words += ["--tensor-parallel-size", str(ranks)]
    replies = vllm.steps_of("over_http", words=words, requests=requests, environment=dict([setting.split("=")]))
    assert [status != 200 for status, _ in replies] == [request is refused for request in requests], replies
    assert "--like" in replies[3][1]
    answers = [json.loads(text) for request, (_, text) in zip(requests, replies, strict=True) if request is ask]
    tokens = [[choice["token_ids"][0] for choice in answer["choices"]] for answer in answers]
    first, second = ([int(one[length - 1].argmax()) for length in lengths] for one in logits)
    assert tokens == [first, first, second] and first != second


@pytest.mark.parametrize(("family", "dtype"), [("qwen3_moe", "keep"), ("qwen3_moe", "fp8"), ("deepseek_v3", "keep")])
@pytest.mark.sample("qwen3_moe-fp8")
def test_the_script_for_sglang(family, dtype, sglang, wide, tmp_path):
    published, runs, logits = two_steps(wide(family), tmp_path, dtype, "sglang")
    (script,) = blocks("python", published, *runs)
    then = f"""
found = [log_probabilities(engine, {reference.PROMPT})]
load(engine, {str(runs[1])!r})
found.append(log_probabilities(engine, {reference.PROMPT}))
"""
    found = sglang.steps_of("run_script", script=script, then=then)
    following = torch.tensor(reference.PROMPT[1:])[:, None]
    first, second = (one[:-1].log_softmax(-1).gather(1, following)[:, 0] for one in logits)
    torch.testing.assert_close(torch.tensor(found), torch.stack([first, second]), atol=1e-3, rtol=0)
    assert (first - second).abs().max() > 0.1
