"""Open a Hugging Face checkpoint that has no family. Its tensors go by their keys, and only to this format."""

import math
from collections.abc import Iterator

from reshard.checkpoint.checkpoint import Checkpoint, Description, Limit
from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tensors import ACTIVATION
from reshard.containers.blob import Blob
from reshard.containers.sharded import Arrays, blobs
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


def read(
    store: Reader, arrays: Arrays, config: Config, side_files: SideFiles, formats: Limit, decodes: bool = True
) -> Checkpoint:
    """Unless `decodes`, no array is taken for the codes or scales of a weight."""
    if not arrays or "" in arrays:
        raise InputError(f"{store.url} holds no tensors, or one with no key. Copy or download the model again.")
    quantised = dict(_quantised(arrays, config)) if decodes else {}
    scales = _activation_scales(arrays) if quantised else {}
    claimed = set(scales)
    for keyed, encoding in quantised.items():
        claimed.update(entry.key for entry in quantisation.components(keyed_entry(keyed), encoding))
    plain = {key: array for key, array in arrays.items() if key not in claimed}
    in_order = sorted([*quantised, *_plain(plain)], key=lambda keyed: _place(arrays, keyed, quantised.get(keyed)))

    inventory = Inventory(store.url)
    shapes = {}
    for keyed in in_order:
        for entry in quantisation.components(keyed_entry(keyed), quantised.get(keyed)):
            for member, (name,) in enumerate(entry.members):
                inventory.add_array(entry.key, arrays[entry.key], entry.pieces_in_array(member))
                shapes[name] = entry.shape
    for key, blob in scales.items():
        inventory.add_whole(key, blob, key + ACTIVATION, blob.shape)
        shapes[key + ACTIVATION] = blob.shape
    arch = Arch(
        layers=0, hidden=0, heads=0, kv_heads=0, head_dim=0, ffn=0, vocab=0, max_positions=0, keyed=tuple(in_order)
    )
    model = Description(NO_FAMILY, arch, dict(config), side_files, formats=formats)
    model = model._replace(dtypes=_dtypes(plain, config, bool(quantised)))
    encodings = {}
    for keyed, encoding in quantised.items():
        encodings.update({weight.name: encoding for weight in keyed.weights})
    (format,) = formats.allowed
    tensors = inventory.tensors(shapes, "", str, encodings=encodings)
    return Checkpoint(format, store, {}, model, tensors)


def _activation_scales(arrays: Arrays) -> dict[str, Blob]:
    return {
        key: array for key, array in arrays.items() if isinstance(array, Blob) and quantisation.is_activation_scale(key)
    }


def _plain(arrays: Arrays) -> Iterator[Keyed]:
    """The tensors that are not quantised. One that is wider than most was kept so on purpose, and is never cast."""
    usual = main_dtype((array.dtype, math.prod(array.shape)) for array in arrays.values())
    widest = SIZE[usual] if usual else 0
    castable = [dtype for dtype in PLAIN_FLOATS if SIZE[dtype] <= widest]
    for key, array in arrays.items():
        yield _keyed(key, array.shape, verbatim=array.dtype not in castable or not array.nbytes)


def _keyed(key: str, shape: Shape, verbatim: bool) -> Keyed:
    """The shape alone tells a stack of matrices from a convolution, so that it has the same names once dequantised."""
    stacked = len(shape) == 3 and shape[0] > 0 and min(shape[1:]) >= 16
    return Keyed(key, shape, verbatim, stacked)


def _quantised(arrays: Arrays, config: Config) -> Iterator[tuple[Keyed, Encoding]]:
    """The weights of which every array is there, in the type and shape that a declared quantisation gives it."""
    try:
        declared = registry.declared(config)
    except InputError:  # its bytes can still be copied
        return
    for key, array in arrays.items():
        if len(array.shape) not in (2, 3) or not all(array.shape):
            continue
        if weight := _weight_begun_by(key, arrays, declared):
            yield weight


def _weight_begun_by(key: str, arrays: Arrays, declared: list[Encoding]) -> tuple[Keyed, Encoding] | None:
    """The quantised weight whose first component this array is, if it is one."""
    array = arrays[key]
    for kind in declared:
        encoding = kind.among(key, arrays.get) if array.dtype in kind.components[0].dtypes else None
        if encoding is None:
            continue
        weight = encoding.weight_of(key, array.shape)
        if weight is None:
            continue
        keyed = _keyed(*weight, verbatim=False)
        if len(array.shape) == 3 and not keyed.stacked:
            return None
        keys = [component.key(keyed.key) for component in encoding.components]
        if all(one in arrays for one in keys):
            headers = [(arrays[one].dtype, arrays[one].shape) for one in keys]
            encoding = encoding.as_stored(keyed.weights[0].shape, headers)
        if _is_complete(keyed, encoding, arrays):
            return keyed, encoding
    return None


def _is_complete(keyed: Keyed, encoding: Encoding, arrays: Arrays) -> bool:
    entries = quantisation.components(keyed_entry(keyed), encoding)
    for entry, component in zip(entries, encoding.components, strict=True):
        array = arrays.get(entry.key)
        if array is None or array.shape != entry.stored_shape or array.dtype not in component.dtypes:
            return False
    return True


def _place(arrays: Arrays, keyed: Keyed, encoding: Encoding | None) -> tuple[str, int]:
    """Where a tensor starts in the source. The target keeps that order, so that reads are long."""
    key = encoding.components[0].key(keyed.key) if encoding else keyed.key
    chunks = blobs(arrays[key])
    return (chunks[0].path, chunks[0].offset) if chunks else ("", 0)


def _dtypes(plain: Arrays, config: Config, decoded: bool) -> Limit:
    """The values of --dtype that the model allows. `decoded` says that some of its weights are known as quantised."""
    declared = settings(config)
    packed = (*_CODES, "int8", "uint8") if declared else _CODES
    undecodable = [
        key
        for key, array in plain.items()
        if array.dtype in packed or key.endswith("_packed") or quantisation.shows_undecodable(key)
    ]
    if undecodable or (declared and not decoded):
        what = some(undecodable) if undecodable else f"weights that are quantised with {method(config)!r}"
        return Limit(["keep"], f"reshard cannot decode {what}, and can only copy this model. Leave out --dtype.")
    return Limit(
        ["keep", *PLAIN_FLOATS],
        "Without a family, reshard does not know which of a model's weights to quantise. Use another --dtype.",
    )
