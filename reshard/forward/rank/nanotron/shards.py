"""Put a parameter together from its shards' slice records, as nanotron does at another layout than it saved."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from reshard.containers import safetensors
from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.tensors import Tensor, box_extents, list_files, read_box
from reshard.storage import Reader
from reshard.storage.parallel import for_each

_FILE = re.compile(r"model/(.+)/model_(\w+?)(?:_pp-rank-[\w-]+)?\.safetensors")


class Slice(NamedTuple):
    """A box of a shard, and its place in the whole parameter. Each has a range for each dimension."""

    blob: Blob
    local: list[range]
    place: list[range]


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    slices: list[Slice]

    def read(self, store: Reader, first: int, out: Tensor) -> None:
        """Fill `out` with the parameter's rows from this one on."""
        out.fill_(math.nan)  # so that a hole shows even when an overlap makes up the count
        filled = 0
        for blob, corner, box in self._overlaps(first, len(out)):
            part = out[box]
            read_box(store, blob, corner, part)
            filled += part.numel()
        if filled != out.numel():
            raise InputError(f"The shards of {self.name!r} in {store.url} do not cover it once. Copy them again.")

    def extents(self, first: int, count: int) -> list[Extent]:
        """The bytes that hold so many rows from this one on."""
        extents = []
        for blob, corner, box in self._overlaps(first, count):
            extents += box_extents(blob, corner, [span.stop - span.start for span in box])
        return extents

    def _overlaps(self, first: int, count: int) -> Iterator[tuple[Blob, list[int], tuple[slice, ...]]]:
        """For each slice that has some of these rows: its shard, their corner there, and their box among the rows."""
        for blob, local, place in self.slices:
            top = max(place[0].start, first)
            bottom = min(place[0].stop, first + count)
            if top < bottom:
                box = [slice(span.start, span.stop) for span in place]
                box[0] = slice(top - first, bottom - first)
                corner = [span.start for span in local]
                corner[0] += top - place[0].start
                yield blob, corner, tuple(box)


def find_parameters(store: Reader) -> dict[str, Parameter]:
    files = list_files(store)
    names = {}
    for path in files:
        if match := _FILE.fullmatch(path):
            names[path] = f"{match[1].replace('/', '.')}.{match[2]}"
    headers = for_each(store, lambda path: safetensors.read_header(store, path, files[path]), names)
    parameters: dict[str, Parameter] = {}
    for (path, name), header in zip(names.items(), headers, strict=True):
        try:
            shape, slices = _record(header)
            if parameters.setdefault(name, Parameter(name, shape, [])).shape != shape:
                raise ValueError("its shape is not the other shards'")
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{store.name(path)} has no usable slice record. Copy it again.") from error
        parameters[name].slices.extend(slices)
    return parameters


def _record(header: safetensors.Header) -> tuple[tuple[int, ...], list[Slice]]:
    """The shape of a shard's whole parameter, and the slices of it that the shard holds."""
    blob = header.arrays["data"]
    if "unsharded_shape" not in header.metadata:
        whole = [range(size) for size in blob.shape]
        return blob.shape, [Slice(blob, whole, whole)]
    shape = tuple(map(int, re.findall(r"\b[0-9]+\b", header.metadata["unsharded_shape"])))
    slices = []
    for pair in header.metadata["local_global_slices_pairs"].split(";"):
        local_text, place_text = pair.split("#")
        local = _ranges(local_text, blob.shape)
        place = _ranges(place_text, shape)
        if list(map(len, local)) != list(map(len, place)):
            raise ValueError("the two sides of a pair differ in size")
        slices.append(Slice(blob, local, place))
    return shape, slices


def _ranges(text: str, shape: tuple[int, ...]) -> list[range]:
    ranges = []
    for part, size in zip(text.split("|"), shape, strict=True):
        start, stop, step = (None if word == "None" else int(word) for word in part.split(","))
        if step not in (None, 1):
            raise ValueError("a slice has a step")
        ranges.append(range(size)[start:stop])
    return ranges
