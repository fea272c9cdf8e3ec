"""Megatron-LM trains with muP's factors, from our flags and with no hooks. transformers judges each end."""

import pytest
import torch
import transformers

import reshard
from tests.support import tiny, weights

pytestmark = pytest.mark.slow

BATCHES = torch.randint(256, (1, 4, 17), generator=torch.Generator().manual_seed(0)).repeat(3, 1, 1)
IDS = BATCHES[0, :, :-1]
MUP = "--use-mup --mup-base-hidden-size 8 --mup-embedding-mult 2.5 --mup-base-head-dim 4"


def logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model(IDS).logits.detach()


def train(trainer, source, folder, *flags):
    """Gives the losses, and the logits of the trained model, which is saved in `run`."""
    reshard.convert(source, folder / "seed", "megatron")
    flags = [*reshard.args(folder / "seed").flags, "--finetune", "--use-distributed-optimizer", *flags]
    last = ("logits", IDS.tolist(), folder / "logits")
    result = trainer.run(1, flags, ("train on", BATCHES.tolist()), ("save", "default", folder / "run"), last)
    return result["losses"], torch.load(folder / "logits/0.pt")["logits"]


def test_granite_starts_at_transformers_loss_and_exports_as_the_trained_granite(local, tmp_path):
    source = tiny.save(tmp_path / "hf", "granitemoe", vocab_size=256)
    losses, trained = train(local, source, tmp_path)
    first = torch.nn.functional.cross_entropy(logits(source).flatten(0, 1), BATCHES[0, :, 1:].flatten())
    assert losses[0] == pytest.approx(first.item(), abs=0.01)  # Megatron trains in bf16
    assert losses[-1] < losses[0] - 0.1

    for name, like in (("like", source), ("alone", None)):
        result = reshard.convert(tmp_path / "run", tmp_path / name, "hf", like=like)
        assert (result.family, result.folded, result.accepted) == ("granitemoe", [], [])
        assert (logits(tmp_path / name) - trained).abs().max() < 1e-4
    assert weights.config(tmp_path / "like") == weights.config(source)

    weights.edit_config(source, logits_scaling=4.0)
    with pytest.raises(reshard.InputError, match="multiplied the logits by 2 times as much"):
        reshard.convert(tmp_path / "run", tmp_path / "other", "hf", like=source)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "deepseek_v3"])
@pytest.mark.sample("qwen2", "qwen3", "deepseek_v3")
def test_an_export_of_another_family_has_the_factors_in_its_weights(family, local, tmp_path):
    source = tiny.save(tmp_path / "hf", family, vocab_size=256)
    _, trained = train(local, source, tmp_path, *MUP.split())
    for name, like in (("like", source), ("alone", None)):
        result = reshard.convert(tmp_path / "run", tmp_path / name, "hf", like=like, dtype="fp32")
        assert len(result.folded) == 3
        assert (logits(tmp_path / name) - trained).abs().max() < 1e-4

    # In the run's own type each product is rounded once, and `verify` knows of the factors.
    reshard.convert(tmp_path / "run", tmp_path / "bf16", "hf", like=source)
    weights.assert_same(
        tmp_path / "bf16",
        {key: value.to(weights.load(source)[key].dtype) for key, value in weights.load(tmp_path / "like").items()},
    )
    assert reshard.verify(tmp_path / "run", tmp_path / "bf16").ok
    with pytest.raises(reshard.InputError, match="give the run first"):
        reshard.verify(tmp_path / "bf16", tmp_path / "run")

    # Megatron applies the factors itself, and its learning rates follow the run's base width.
    result = reshard.convert(tmp_path / "run", tmp_path / "again", "megatron", like=source)
    flags = reshard.args(tmp_path / "again").flags
    assert result.folded == [] and flags[flags.index("--mup-base-hidden-size") + 1] == "8"
    local.run(1, flags, ("logits", IDS.tolist(), tmp_path / "resumed"))
    assert torch.equal(torch.load(tmp_path / "resumed/0.pt")["logits"], trained)
