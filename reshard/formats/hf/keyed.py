"""Open a Hugging Face checkpoint that has no family. Its tensors go by their keys, and only to this format."""

import contextlib
import math
from collections.abc import Iterator

from reshard.checkpoint.checkpoint import Checkpoint, Description, Limit
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tensors import ACTIVATION, Inventory
from reshard.containers.blob import Blob
from reshard.containers.sharded import Array, Arrays, blobs
from reshard.dtypes import PLAIN_FLOATS, SIZE, main_dtype
from reshard.encodings import registry
from reshard.encodings.base import Config, Encoding, method, settings
from reshard.errors import InputError, some
from reshard.families.family import NO_FAMILY
from reshard.formats.hf import quantisation
from reshard.formats.hf.keys import keyed_entry
from reshard.model import Arch, Keyed, Shape
from reshard.storage import Reader

_CODES = ("fp8", "fp8_e5m2", "e8m0")  # these mean nothing without their scales


def read(store: Reader, arrays: Arrays, config: Config, side_files: SideFiles, formats: Limit) -> Checkpoint:
    if not arrays or "" in arrays:
        raise InputError(f"{store.url} holds no tensors, or one with no key. Copy or download the model again.")
    quantised = dict(_quantised(arrays, config))
    parts = {e.key for keyed, kind in quantised.items() for e in quantisation.components(keyed_entry(keyed), kind)}
    whole = {key: blob for key, blob in arrays.items() if isinstance(blob, Blob)} if quantised else {}
    scales = {key: blob for key, blob in whole.items() if quantisation.is_activation_scale(key)}
    plain = {key: blob for key, blob in arrays.items() if key not in parts and key not in scales}
    usual = main_dtype((array.dtype, math.prod(array.shape)) for array in plain.values())
    widest = SIZE[usual] if usual else 0
    castable = [dtype for dtype in PLAIN_FLOATS if SIZE[dtype] <= widest]
    held = [
        *quantised,
        *(_keyed(key, blob.shape, blob.dtype not in castable or not blob.nbytes) for key, blob in plain.items()),
    ]
    held.sort(key=lambda keyed: _place(arrays, keyed, quantised.get(keyed)))

    inventory = Inventory(store.url)
    shapes = {}
    for keyed in held:
        for entry in quantisation.components(keyed_entry(keyed), quantised.get(keyed)):
            for member, (name,) in enumerate(entry.members):
                inventory.add_array(entry.key, arrays[entry.key], entry.pieces(member, member * entry.member_size))
                shapes[name] = entry.shape
    for key, blob in scales.items():
        inventory.add_whole(key, blob, key + ACTIVATION, blob.shape)
        shapes[key + ACTIVATION] = blob.shape
    arch = Arch(0, 0, 0, 0, 0, 0, 0, 0, keyed=tuple(held))
    model = Description(NO_FAMILY, arch, dict(config), side_files, formats=formats)
    model = model._replace(dtypes=_dtypes(plain, config, bool(quantised)))
    encodings = {weight.name: kind for keyed, kind in quantised.items() for weight in keyed.weights}
    (format,) = formats.allowed
    tensors = inventory.tensors(shapes, "", str)
    return Checkpoint(format, store, {}, model, tensors, inventory.replicas, encodings=encodings)


def _keyed(key: str, shape: Shape, verbatim: bool) -> Keyed:
    """The shape alone tells a stack of matrices from a convolution, so that it has the same names once dequantised."""
    return Keyed(key, shape, verbatim, len(shape) == 3 and shape[0] > 0 and min(shape[1:]) >= 16)


def _quantised(arrays: Arrays, config: Config) -> Iterator[tuple[Keyed, Encoding]]:
    """The weights of which every array is there, in the type and shape that a declared quantisation gives it."""
    kinds: list[Encoding] = []
    with contextlib.suppress(InputError):  # its bytes can still be copied
        kinds = registry.declared(config)
    for key, blob in arrays.items():
        for kind in kinds if len(blob.shape) in (2, 3) and all(blob.shape) else ():
            if blob.dtype in kind.components[0].dtypes and (found := kind.weight_of(key, blob.shape)):
                keyed = _keyed(*found, verbatim=False)
                if len(blob.shape) == 3 and not keyed.stacked:
                    break
                held = [arrays.get(component.key(keyed.key)) for component in kind.components]
                if all(held):
                    kind = kind.as_stored(keyed.weights[0].shape, [(one.dtype, one.shape) for one in held if one])
                wanted = zip(quantisation.components(keyed_entry(keyed), kind), kind.components, strict=True)
                if all(_fits(arrays.get(e.key), e.stored_shape, component.dtypes) for e, component in wanted):
                    yield keyed, kind
                    break


def _fits(blob: Array | None, shape: Shape, dtypes: tuple[str, ...]) -> bool:
    return blob is not None and blob.shape == shape and blob.dtype in dtypes


def _place(arrays: Arrays, keyed: Keyed, kind: Encoding | None) -> tuple[str, int]:
    """The target keeps the source's order, so that reads are long."""
    held = blobs(arrays[kind.components[0].key(keyed.key) if kind else keyed.key])
    return (held[0].path, held[0].offset) if held else ("", 0)


def _dtypes(plain: Arrays, config: Config, decoded: bool) -> Limit:
    packed = (*_CODES, *(("int8", "uint8") if settings(config) else ()))
    left = [
        key
        for key, blob in plain.items()
        if blob.dtype in packed or key.endswith(("_packed", "_zero_point", "_g_idx", "pre_quant_scale"))
    ]
    if left or (settings(config) and not decoded):
        what = some(left) if left else f"weights that are quantised with {method(config)!r}"
        return Limit(["keep"], f"reshard cannot decode {what}, and can only copy this model. Leave out --dtype.")
    return Limit(
        ["keep", *PLAIN_FLOATS],
        "Without a family, reshard does not know which of a model's weights to quantise. Use another --dtype.",
    )
