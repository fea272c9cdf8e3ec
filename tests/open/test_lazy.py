"""The lazy tensors that vLLM is given behave as torch's own, and read only the windows that are used."""

import math
import random

import pytest
import torch

import reshard
from reshard.serving.feed import Feed
from reshard.serving.lazy import LazyStorage, LazyTensor
from tests.support import plain_model, weights

SHAPE = (4, 6, 3, 8)


def lazy_and_real():
    """The same tensor twice, and a list that gets the size of each window that is read."""
    real = torch.arange(math.prod(SHAPE), dtype=torch.float32).reshape(SHAPE)
    stored = real.clone()
    sizes = []

    def read(window):
        sizes.append(math.prod(map(len, window)))
        return stored[tuple(slice(axis.start, axis.stop) for axis in window)].clone()

    return LazyTensor(LazyStorage(SHAPE, read), real.to("meta")), real, sizes


USES = {
    "narrow": (lambda t: t.narrow(1, 2, 3), 1 / 2),
    "one expert": (lambda t: t[2], 1 / 4),
    "turned halves": (lambda t: t.transpose(1, 3).chunk(2, 1)[1].unbind()[3], 1 / 8),
    "joined axes": (lambda t: t.view(4, 6, -1)[..., 8:16], 1 / 3),
    "across lines": (lambda t: t.view(4, 6, -1)[:2, :, 4:12], 1 / 3),
    "split axis": (lambda t: t.reshape(2, 2, 6, 3, 8)[1], 1 / 2),
    "flat": (lambda t: t.flatten()[150:280], 1 / 4),
    "same type": (lambda t: t.to("cpu", torch.float32).contiguous().data.detach()[:1], 1 / 4),
    "same width": (lambda t: t.view(torch.int32)[1], 1 / 4),
    "other width": (lambda t: t.view(torch.uint8)[1], 1),
    "expanded": (lambda t: t[0, 0, 0, :1].expand(5), 1 / 576),
    "nothing": (lambda t: t[:0], 0),
    "arithmetic": (lambda t: torch.cat([t[0] * 2, t[3].bfloat16().float()]), 1 / 2),
    "a number": (lambda t: torch.tensor([t[1, 1, 1, 1].item(), *t[0, 0, 0, :2].tolist()]), 3 / 576),
    "numpy": (lambda t: torch.from_numpy(t[1].numpy()), 1),
    "in place": (lambda t: (t[1].add_(1), torch.neg(t[0], out=t[2]), t)[-1], 1),
    "a parameter": (lambda t: torch.nn.Parameter(t[1], requires_grad=False), 1 / 4),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES)
def test_a_use_gives_torchs_values_and_reads_its_share(use, mode):
    function, share = USES[use]
    with mode():
        lazy, real, sizes = lazy_and_real()
        wanted = function(real)
        assert torch.equal(torch.empty_like(wanted).copy_(function(lazy)), wanted)
    assert sum(sizes) == pytest.approx(share * real.numel())


def random_view(tensor, chance):
    axis = chance.randrange(tensor.ndim)
    start = chance.randrange(tensor.shape[axis])
    kind = chance.choice(["slice", "slice", "transpose", "join", "select"])
    if kind == "slice":
        return tensor[(*[slice(None)] * axis, slice(start, start + chance.randint(1, 30), chance.randint(1, 2)))]
    if kind == "transpose":
        return tensor.transpose(axis, -1)
    if kind == "join":
        return tensor.flatten(axis, min(axis + 1, tensor.ndim - 1))
    return tensor.select(axis, start).unsqueeze(0)


def test_chains_of_views():
    for seed in range(300):
        views = []
        for tensor in lazy_and_real()[:2]:
            chance = random.Random(seed)
            for _ in range(4):
                tensor = random_view(tensor, chance)
            views.append(tensor.clone())
        assert torch.equal(*views), seed


def test_a_copy_to_no_memory_reads_nothing():
    lazy, real, sizes = lazy_and_real()
    real.to("meta").copy_(lazy)
    assert sizes == []


def test_a_change_of_shape_in_place_is_refused():
    with pytest.raises(NotImplementedError, match="in place"):
        lazy_and_real()[0].unsqueeze_(0)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    plain_model.save(folder, ffn=512, layers=6)
    return folder


def test_a_layer_is_fetched_ahead_as_the_one_before_was_used(model, monkeypatch):
    """A rank of a middle stage, which takes the first half of each matrix."""
    saved = weights.load(model)
    with reshard.open(model) as source:
        calls = []
        windows = source.windows
        monkeypatch.setattr(source, "windows", lambda reads: calls.append(len(reads)) or windows(reads))
        used = 0
        for key, tensor in Feed(source, {}).tensors():
            if key.startswith(("model.layers.1.", "model.layers.2.", "model.layers.3.")):
                half = tensor.chunk(2)[0].clone()
                assert weights.same_bits(half, saved[key].chunk(2)[0])
                used += half.nbytes
        assert [count for count in calls if count] == [1] * 9 + [9, 9]
        assert source.read_bytes == pytest.approx(used, rel=0.001)


def test_a_wrong_forecast_gives_the_right_values(model):
    saved = weights.load(model)
    chance = random.Random(0)
    with reshard.open(model) as source:
        tensors = list(Feed(source, {}).tensors())
        for key, tensor in tensors + chance.sample(tensors, 20):
            part = chance.randrange(3)
            if part < 2:
                assert weights.same_bits(tensor.chunk(2)[part].clone(), saved[key].chunk(2)[part])


def test_a_tensor_that_a_loader_keeps_outlives_the_source(model):
    with reshard.open(model) as source:
        feed = Feed(source, {})
        (kept,) = [tensor[3:] for key, tensor in feed.tensors() if key == "model.norm.weight"]
        feed.settle()
        assert source.read_bytes == 2 * 256
    assert weights.same_bits(kept.clone(), weights.load(model)["model.norm.weight"][3:])
