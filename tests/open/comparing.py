"""Hold an open model against what safetensors gives for the folder that `convert` wrote."""

import random

import pytest
import safetensors
import torch

import reshard
from tests.support import weights


def same_slice(ours, theirs):
    """Bit for bit. A slice of one element keeps its strides unless it is cloned so."""
    return weights.same_bits(*(one.clone(memory_format=torch.contiguous_format) for one in (ours, theirs)))


def random_index(shape, chance):
    items = []
    for size in shape[: chance.randint(1, 4)]:
        start = chance.randrange(size or 1)
        stop = chance.randint(min(start + 1, size), size)
        kinds = [slice(None), slice(start, stop), slice(start, stop), slice(start, stop, chance.randint(2, 3))]
        items.append(chance.choice([*kinds, start] if size else kinds))
    return tuple(items)


def assert_as_exported(model, export, slices=2):
    """Every tensor, its header, and some slices of each."""
    assert model.config == weights.config(export)
    weights.assert_same(dict(model.items()), export)
    chance = random.Random(0)
    for path in export.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as written:
            assert model.metadata() == written.metadata()
            for key in written.offset_keys():
                ours = model.get_slice(key)
                theirs = written.get_slice(key)
                assert (ours.get_shape(), ours.get_dtype()) == (theirs.get_shape(), theirs.get_dtype())
                for _ in range(slices):
                    index = random_index(theirs.get_shape(), chance)
                    assert same_slice(ours[index], theirs[index]), (key, index)


def assert_as_converted(source, tmp_path, slices=2, **options):
    done = reshard.convert(source, tmp_path / "export", "hf", **options)
    with reshard.open(source, **options) as model:
        assert_as_exported(model, tmp_path / "export", slices)
        assert model.warnings == done.warnings


def refusal_of_both(source, tmp_path, **options):
    """The message with which `convert` refuses, which must be that of `open`."""
    with pytest.raises(reshard.InputError) as converting:
        reshard.convert(source, tmp_path / "refused", "hf", **options)
    with pytest.raises(reshard.InputError) as opening, reshard.open(source, **options) as model:
        model.get_tensors()
    assert str(opening.value) == str(converting.value)
    return str(opening.value)
