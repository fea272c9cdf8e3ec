import json

import numpy as np
import pytest
import torch

from reshard.errors import InputError
from reshard.forward.logits import LogitSums
from reshard.forward.rank.prompts import ANSWER
from tests.forward.helpers import add_tokenizer, convert
from tests.support import tiny

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{% if add_generation_prompt %}<a>{% endif %}"
)


@pytest.fixture
def model(tmp_path):
    return tiny.save(tmp_path / "hf", "llama", max_position_embeddings=1024)


@pytest.mark.slow
def test_a_prompt_goes_through_the_chat_template(model, run, tmp_path):
    add_tokenizer(model, TEMPLATE)
    result = run(convert(model, tmp_path / "out"), model, prompt="Hello")
    opening, answer = len("<user>Hello<a>"), len(ANSWER.encode())
    assert (result["prompt"]["answer_start"], result["prompt"]["tokens"]) == (opening, opening + answer)
    assert (result["whole_model"]["answer"]["tokens"], result["whole_model"]["answer"]["top1"]) == (answer, 1)
    assert run(model, model)["prompt"]["origin"] == "the built-in prompt through the chat template"


@pytest.mark.slow
def test_without_a_tokenizer_the_ids_are_random_and_a_prompt_is_refused(model, run):
    result = run(model, model)
    assert result["prompt"]["origin"].startswith("seeded random ids")
    assert result["whole_model"]["answer"] is None
    with pytest.raises(InputError, match="--prompt cannot be used: the checkpoint has no tokenizer"):
        run(model, model, prompt="Hello")


@pytest.mark.slow
def test_a_tokenizers_own_code_is_not_run(model, run, tmp_path):
    (model / "tiktoken.model").write_text("")
    (model / "remote.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    remote = {"tokenizer_class": "Remote", "auto_map": {"AutoTokenizer": ["remote.Remote", None]}}
    (model / "tokenizer_config.json").write_text(json.dumps(remote))
    assert run(model, model)["prompt"]["origin"].startswith("seeded random ids")
    assert not (tmp_path / "sprung").exists()


def test_the_logit_figures_match_torchs():
    want, got = torch.randn(2, 50, 7, generator=torch.Generator().manual_seed(0))
    slabs = [LogitSums.of(got[:, a:b].numpy(), want[:, a:b].numpy(), a) for a, b in ((5, 7), (0, 1), (1, 5))]
    figures = slabs[0].merged(slabs[1]).merged(slabs[2]).figures()
    kl = torch.nn.functional.kl_div(got.log_softmax(1), want.log_softmax(1), log_target=True, reduction="batchmean")
    expected = [(got - want).abs().mean(), (got - want).abs().max(), kl, (got.argmax(1) == want.argmax(1)).sum() / 50]
    np.testing.assert_allclose([figures[name] for name in ("mean_error", "max_error", "kl", "top1")], expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("window", "listed"), [(6, False), ((1 << 20) - 1, False), (1 << 20, True)])
def test_a_window_that_no_probe_fills_is_listed(window, listed, run, tmp_path):
    model = tiny.save(tmp_path / "hf", "mistral", sliding_window=window, max_position_embeddings=1 << 22)
    assert bool(run(model, model)["unexercised"]) == listed
