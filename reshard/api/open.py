"""reshard.open"""

import contextlib
import functools
import json
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Self, Unpack

from reshard.api.frameworks import TensorLibrary, library_named
from reshard.api.indexing import narrowed
from reshard.api.options import Options, parse
from reshard.api.planning import accepted_plan
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.side_files import CONFIG
from reshard.containers import safetensors
from reshard.dtypes import DTYPES
from reshard.errors import InputError
from reshard.formats.hf.format import HF
from reshard.gc import gc_paused
from reshard.options.keywords import OpenKeywords
from reshard.planner.plan import Plan
from reshard.planner.windows import KeyedArray, Window, keyed_arrays, whole_window
from reshard.run.checks.forecast import Forecast
from reshard.run.checks.on_demand import Vetting
from reshard.run.checks.preview import Preview
from reshard.run.checks.readback import open_written
from reshard.run.supply import Cutout, Supplier
from reshard.sources.locations import Location
from reshard.storage import closed_with


def open(src: Location, framework: str = "pt", **options: Unpack[OpenKeywords]) -> "OpenModel":
    """The Hugging Face model that `convert` would write for the checkpoint at `src`, read on demand.

    `framework` is "pt" for torch's tensors, or "np" for numpy's arrays.
    """
    library = library_named(framework)
    with contextlib.ExitStack() as resources, closed_with(resources):
        asked = parse("open", src, options)
        if asked.verify == "forward":
            raise InputError("The forward check needs a written target. Use convert, or leave out --verify forward.")
        asked.require_loader_of(HF)
        source = asked.source.open()
        if source.model.family.guess:
            _require_no_proof(asked, source)
        plan = accepted_plan(asked, source, HF, asked.budget)
        with gc_paused():
            forecast = Forecast(plan, source.store)
            arrays = _arrays(plan, forecast)
            written = open_written(plan, Preview(forecast, plan.target.entry_files))
        vetting = Vetting(plan, written, thorough=asked.verify != "none")
        supplier = Supplier(plan, vetting, asked.workers or 1)
        resources.callback(supplier.close)
        vetting.check_source(supplier.scanner())
        return OpenModel(plan, arrays, supplier, library, resources.pop_all())


def _require_no_proof(asked: Options, source: Checkpoint) -> None:
    """Refuse a guessed family, unless its tensors only move."""
    from reshard.api import _guess, _proof  # which import the forward check
    from reshard.api._forward import ForwardCheck

    if _proof.is_at_stake(source, HF):
        raise InputError(f"{_proof.UNPROVED}, and that needs a written target. Convert it with --to hf.")
    with ForwardCheck(asked, asked.verify_dtype, asked.prompt, print) as check:
        _guess.settled(asked, source, HF, check)


def _arrays(plan: Plan, forecast: Forecast) -> dict[str, KeyedArray]:
    """The arrays that the planned files' own headers list."""
    listed = forecast.files()
    arrays: dict[str, KeyedArray] = {}
    for file in plan.target.files:
        arrays |= keyed_arrays(file, safetensors.read_header(forecast, file.path, listed[file.path]).arrays)
    return arrays


class OpenModel:
    """A checkpoint's tensors under Hugging Face's keys, with the methods of safetensors' `safe_open`."""

    def __init__(
        self,
        plan: Plan,
        arrays: dict[str, KeyedArray],
        supplier: Supplier,
        library: TensorLibrary,
        resources: contextlib.ExitStack,
    ) -> None:
        self.config: dict[str, Any] = json.loads(plan.target.entry_files[CONFIG])
        self.warnings: list[str] = plan.warnings
        self.plan = plan  # not public, and nor are `arrays` and `windows`. The plug-in for vLLM uses them
        self.arrays = arrays
        self._supplier = supplier
        self._library = library
        self._resources = resources

    @property
    def read_bytes(self) -> int:
        """The bytes of weights that it has read so far."""
        return self._supplier.traffic.bytes

    def keys(self) -> list[str]:
        """Every key, sorted."""
        return sorted(self.arrays)

    def offset_keys(self) -> list[str]:
        """Every key, in the order of the source's bytes."""
        return list(self._by_place)

    def metadata(self) -> dict[str, str]:
        return {"format": "pt"}

    def get_tensor(self, key: str) -> Any:
        ((_, tensor),) = self.items([key])
        return tensor

    def get_tensors(self) -> dict[str, Any]:
        """The whole model, in memory."""
        return dict(self.items())

    def get_slice(self, key: str) -> "TensorSlice":
        """A tensor that is not read until it is indexed."""
        return TensorSlice(self, key, self._array(key), self._library)

    def items(self, keys: Iterable[str] | None = None) -> Iterator[tuple[str, Any]]:
        """Each key and its tensor, fetched ahead in bounded memory: these in their order, or all in the source's."""
        chosen = self._by_place if keys is None else list(keys)
        tensors = self.windows([(key, whole_window(self._array(key).shape)) for key in chosen])
        return ((key, next(tensors)) for key in chosen)  # zip would keep the last tensor alive

    def windows(self, wanted: Iterable[tuple[str, Window]]) -> Generator[Any, None, None]:
        """This window of each key in turn, fetched ahead."""
        cuts = [Cutout(self._array(key), window) for key, window in wanted]
        with contextlib.closing(self._supplier.made(cuts)) as made:
            for cut in cuts:
                yield self._library.tensor(next(made), cut.array.dtype)

    def close(self) -> None:
        """End its threads and connections. The tensors that it has given stay valid."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _array(self, key: str) -> KeyedArray:
        if key not in self.arrays:
            raise InputError(f"The model has no tensor {key!r}. keys() lists those that it has.")
        return self.arrays[key]

    @functools.cached_property
    def _by_place(self) -> list[str]:
        places = {}
        place = ("", "", 0)
        for key, array in self.arrays.items():
            place = self._supplier.place(array) or place  # a tensor's one scale follows its codes
            places[key] = place
        return sorted(places, key=places.__getitem__)


class TensorSlice:
    """One tensor of an open model. An index reads only the ranges that it spans."""

    def __init__(self, model: OpenModel, key: str, array: KeyedArray, library: TensorLibrary) -> None:
        self._model = model
        self._key = key
        self._array = array
        self._library = library

    def get_shape(self) -> list[int]:
        return list(self._array.shape)

    def get_dtype(self) -> str:
        """safetensors' name for its type, such as BF16."""
        return DTYPES[self._array.dtype].safetensors

    def __getitem__(self, index: Any) -> Any:
        window, within = narrowed(index, self._array.shape)
        (tensor,) = self._model.windows([(self._key, window)])
        return self._library.selected(tensor, within)
