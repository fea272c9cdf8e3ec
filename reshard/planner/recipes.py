"""Decide each target tensor's type, and the operation that makes it from the source."""

from collections import Counter
from typing import NamedTuple

from reshard.dtypes import DTYPES, PLAIN_FLOATS
from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint, Description
from reshard.formats.hf import quantisation
from reshard.formats.hf.entries import entries
from reshard.formats.side_files import CONFIG
from reshard.formats.stored import LORA_A, LORA_B, MX_CODES, MX_EXPONENTS, SCALES
from reshard.formats.target import Tensor
from reshard.formats.training import MASTER, is_state
from reshard.model import Shape, matrix, weights
from reshard.ops import fp8, lora, mxfp4
from reshard.ops.base import Cast, Copy, Op
from reshard.pieces import Box


class Recipe(NamedTuple):
    op: Op
    shape: Shape


Recipes = dict[str, Recipe]


def choose(source: Checkpoint, dtype: str, holds_quantised: bool) -> tuple[Recipes, Description]:
    """The recipes, and the model with a config that tells the truth about them."""
    model, shapes = source.model, weights(source.model.arch)
    if dtype == "fp8" and not holds_quantised:
        raise InputError("Only a Hugging Face target can hold block FP8. Use --to hf, or another --dtype.")
    # A config from --like can describe a quantised release over plain weights. The other path corrects it.
    truthful = quantisation.KEY not in model.config or any(name.endswith((SCALES, MX_CODES)) for name in source.tensors)
    untouched = truthful and not source.adapter and not source.from_master
    if holds_quantised and untouched and (dtype == "keep" or (dtype == "fp8" and source.fp8_block)):
        recipes = {name: recipe for base in shapes for name, recipe in as_stored(source, base).items()}
        return recipes, _with_dtype(model, recipes)
    config = {key: value for key, value in model.config.items() if key != quantisation.KEY}
    recipes = {}
    for name, shape, quantisable, keeps_precision in shapes.values():
        if dtype == "fp8" and quantisable:
            recipes |= quantised(name, values(source, name, "fp32"), shape, quantisation.USUAL_BLOCK)
        else:
            kept = dtype in ("keep", "fp8") or keeps_precision
            recipes[name] = Recipe(values(source, name, None if kept else dtype), shape)
    if dtype == "fp8":
        config[quantisation.KEY] = quantisation.fp8_settings(quantisation.USUAL_BLOCK, _plain_modules(model, recipes))
    cast = dtype in PLAIN_FLOATS or source.from_master
    return recipes | optimizer_state(source), _with_dtype(model._replace(config=config), recipes, force=cast)


def optimizer_state(source: Checkpoint) -> Recipes:
    """Whatever state is kept. It is never cast."""
    held = source.tensors.items() if source.training else ()
    return {name: Recipe(Copy(name, tensor.dtype), tensor.shape) for name, tensor in held if is_state(name)}


def as_stored(source: Checkpoint, name: str) -> Recipes:
    """A tensor's stored arrays, untouched."""
    held = (name + kind for kind in ("", SCALES, MX_CODES, MX_EXPONENTS) if name + kind in source.tensors)
    return {part: Recipe(Copy(part, source.tensors[part].dtype), source.tensors[part].shape) for part in held}


def values(source: Checkpoint, name: str, dtype: str | None) -> Op:
    """A tensor's values in this type, with any adapter merged. None keeps a plain type, and makes others bf16."""
    base = _stored_values(source, name, dtype)
    if name not in source.merges:
        return base
    a, b = (Copy(name + factor, source.tensors[name + factor].dtype) for factor in (LORA_A, LORA_B))
    rank = source.tensors[a.tensor].shape[0]
    return lora.Merge(_stored_values(source, name, "fp32"), a, b, rank, source.merges[name], base.dtype)


def _stored_values(source: Checkpoint, name: str, dtype: str | None) -> Op:
    if source.from_master and name + MASTER in source.tensors:
        name += MASTER
    if name not in source.tensors:
        return mxfp4.Unpack(name + MX_CODES, name + MX_EXPONENTS, dtype or "bf16")
    if scales := source.tensors.get(name + SCALES):
        assert source.fp8_block
        return fp8.Dequantise(name, Copy(name + SCALES, scales.dtype), source.fp8_block, dtype or "bf16")
    copy = Copy(name, source.tensors[name].dtype)
    return copy if dtype in (None, copy.dtype) else Cast(copy, dtype)


def quantised(name: str, op: Op, shape: Shape, block: fp8.Block) -> Recipes:
    scales = fp8.Scales(op, matrix(shape), block)
    grid = fp8.blocks(Box.whole(*matrix(shape)), block).shape
    return {name: Recipe(fp8.Quantise(scales), shape), name + SCALES: Recipe(scales, grid)}


def tensors(recipes: Recipes) -> dict[str, Tensor]:
    return {name: Tensor(op.dtype, shape) for name, (op, shape) in recipes.items()}


def _plain_modules(model: Description, recipes: Recipes) -> list[str]:
    modules = ["lm_head"] * model.arch.tied
    for entry in entries(model.family, model.arch):
        if entry.fused and not entry.stored:
            raise InputError(
                f"{model.family.model_type} stores its experts fused, and has no block FP8 release to follow. "
                "Use another --dtype."
            )
        if len(entry.shape) == 2 and entry.members[0][0] + SCALES not in recipes:
            modules.append(entry.key.removesuffix(".weight"))
    return modules


def _with_dtype(model: Description, recipes: Recipes, force: bool = False) -> Description:
    """Name the weights' type in a config that was made by us, or whose weights were cast."""
    counts = Counter(op.dtype for name, (op, _) in recipes.items() if op.dtype in PLAIN_FLOATS and "#" not in name)
    name = DTYPES[counts.most_common(1)[0][0]].torch
    if not force and CONFIG in model.side_files:
        return model
    keys = [key for key in ("dtype", "torch_dtype") if key in model.config] or ["torch_dtype"]
    return model._replace(config=model.config | dict.fromkeys(keys, name))
