"""Account for every array of a Hugging Face checkpoint: a weight claims it, or a named rule drops it."""

from collections.abc import Iterable
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Description, ReadOptions
from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.tensors import ACTIVATION
from reshard.containers.blob import Blob
from reshard.containers.sharded import Array, Arrays
from reshard.dtypes import INTEGERS, PLAIN_FLOATS
from reshard.encodings.base import Encoding
from reshard.formats.hf import quantisation
from reshard.formats.hf.entry import Entry
from reshard.formats.hf.keys import MTP_COPIES
from reshard.formats.hf.spares import with_spares
from reshard.model import Shape, logical_tensors, weights

_COPIES_DROPPED = "MTP's copies of the embedding and the head, which follow the main ones"


class _StoredForm(NamedTuple):
    """How one weight was stored. Those of its shape and type are most likely stored alike."""

    encoding: Encoding | None
    arrays: list[quantisation.ArrayPattern]


class ArrayClaims:
    """A checkpoint's arrays, as they pass into an inventory."""

    def __init__(self, model: Description, arrays: Arrays, reading: ReadOptions, where: str) -> None:
        arrays = with_spares(model, arrays)
        self.inventory = Inventory(where)
        self.shapes: dict[str, Shape] = logical_tensors(model.arch, megatron=False)  # what the inventory must cover
        self.keys: dict[str, str] = {}  # of each logical tensor, for messages
        self.encodings: dict[str, Encoding] = {}
        self._refresh_mtp = reading.refresh_mtp
        self._unclaimed = dict(arrays)
        self._integers = {name for name, weight in weights(model.arch).items() if weight.integer}
        self._recognise = quantisation.recogniser(model.config, self._unclaimed, arrays.get, where)
        self._never_alike = quantisation.never_alike(model.config)
        self._forms: dict[object, _StoredForm] = {}

    def claim_all(self, entries: Iterable[Entry]) -> None:
        """Claim the arrays of whichever of these entries are stored, and then settle the rest."""
        for entry in entries:
            if not self._unclaimed and len(self.keys) >= len(self.shapes):
                break
            self._claim(entry)
        if self.encodings:
            quantisation.refuse_undecodable(self._unclaimed, self.inventory.where)
            self._claim_activation_scales()
        for key in self._unclaimed:
            self.inventory.unknown(key)

    def _claim(self, entry: Entry) -> None:
        name = entry.members[0][0]
        if entry.mtp and self._refresh_mtp and name in MTP_COPIES:
            if self._unclaimed.pop(entry.key, None):
                self.inventory.drop(entry.key, _COPIES_DROPPED)
            return

        array = self._unclaimed.get(entry.key)
        if array and entry.padding:
            self._claim_padded(entry, array)
            return

        # Most weights of a large model are whole arrays, stored just as an earlier one was. Those take a short cut.
        dtype = array.dtype if array else None
        is_integer = name in self._integers
        likeness = None
        may_be_alike = not entry.fused and not entry.key.endswith(self._never_alike)
        if may_be_alike and self.shapes.get(name) == entry.shape:
            likeness = entry.shape, entry.stored, is_integer, dtype
            form = self._forms.get(likeness)
            if form and self._claim_whole(entry, name, form):
                return

        is_plain = dtype in (INTEGERS if is_integer else PLAIN_FLOATS)
        encoding = None if is_plain else self._recognise(entry)
        components = quantisation.components(entry, encoding) if is_plain or encoding else []
        if likeness and components:
            dtypes = [self._unclaimed[component.key].dtype for component in components]
            form = _StoredForm(encoding, quantisation.pattern(entry, encoding, dtypes))
            self._forms[likeness] = form
            if self._claim_whole(entry, name, form):
                return

        for member in entry.tensors:
            self._note(member, entry, encoding)
        for component in components:
            self._claim_pieces(component, is_the_weight=component is entry)

    def _claim_whole(self, entry: Entry, name: str, form: _StoredForm) -> bool:
        """Claim a weight if each of its arrays is whole, and has this form."""
        unclaimed = self._unclaimed
        matches = []
        for suffix, key_of, dtype, stored_shape, shape in form.arrays:
            key = key_of(entry.key)
            blob = unclaimed.get(key)
            if not isinstance(blob, Blob) or blob.dtype != dtype or blob.shape != stored_shape:
                return False
            matches.append((key, blob, name + suffix, shape))
        self._note(name, entry, form.encoding)
        for key, blob, tensor, shape in matches:
            del unclaimed[key]
            self.shapes[tensor] = shape
            self.inventory.add_whole(key, blob, tensor, shape)
        return True

    def _claim_pieces(self, component: Entry, is_the_weight: bool) -> None:
        """Claim one array that may be fused or sharded. It is the weight itself, or codes or scales of it."""
        array = self._unclaimed.pop(component.key)
        self.inventory.check_shape(component.key, array.shape, component.stored_shape)
        for member, names in enumerate(component.members):
            self.inventory.add_array(component.key, array, component.pieces_in_array(member))
            if not is_the_weight:
                self.shapes.update(zip(names, component.part_shapes, strict=True))

    def _claim_padded(self, entry: Entry, array: Array) -> None:
        """Claim a vector that may be stored with zeros after it. Those are checked before anything is written."""
        if array.shape == entry.shape:
            self._claim(entry._replace(stored=None))
            return
        if array.dtype not in PLAIN_FLOATS:
            return
        self._note(entry.first_tensor, entry, None)
        self._claim_pieces(entry, is_the_weight=True)
        self.inventory.expect_zeros(entry.key, array, entry.padding)

    def _note(self, name: str, entry: Entry, encoding: Encoding | None) -> None:
        """Record a logical tensor's key and encoding."""
        self.keys.setdefault(name, entry.key)
        if encoding:
            self.encodings[name] = encoding
            if encoding.components[0].suffix:  # no stored tensor has the plain name
                self.shapes.pop(name, None)

    def _claim_activation_scales(self) -> None:
        """Each lies in the module of a weight, or in the one around that."""
        scales = [key for key in self._unclaimed if quantisation.is_activation_scale(key)]
        if not scales:
            return
        modules = {key.rsplit(".", levels)[0] for key in self.keys.values() for levels in (1, 2)}
        for key in scales:
            array = self._unclaimed[key]
            if key.rpartition(".")[0] in modules and isinstance(array, Blob):
                del self._unclaimed[key]
                self.inventory.add_whole(key, array, key + ACTIVATION, array.shape)
                self.shapes[key + ACTIVATION] = array.shape
