"""From a trainer's arrays, under the keys that transformers' model has in memory, to a checkpoint."""

import dataclasses
import functools
import re

from reshard.checkpoint.checkpoint import Checkpoint, Description, ReadOptions
from reshard.checkpoint.outline import NoArchitectureError, Unidentified
from reshard.checkpoint.side_files import CONFIG, SideFiles
from reshard.config import ModelConfig
from reshard.containers.blob import Blob
from reshard.containers.sharded import Array, Arrays, blobs
from reshard.errors import InputError
from reshard.families.family import NoFamilyError
from reshard.formats.format import Files
from reshard.formats.hf import read as hf
from reshard.formats.hf import value_head
from reshard.formats.hf.parts import with_parts
from reshard.formats.megatron.adapter import ONLY_AN_ADAPTER
from reshard.formats.peft import inline
from reshard.formats.trainers import by_key
from reshard.formats.trainers.folder import side_files_in, step_of
from reshard.storage import Reader

# What torch.compile, activation checkpointing, FSDP and DDP add to a module's name.
_WRAPPERS = re.compile(r"^(module\.)+|(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@dataclasses.dataclass(frozen=True)
class TrainerSave:
    """One folder that a trainer has saved, and what its reader has left behind of it."""

    format: str
    store: Reader
    files: Files
    reading: ReadOptions
    dropped: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def side_files(self) -> SideFiles:
        inside = side_files_in(self.store, self.files)
        if CONFIG in inside:
            return inside
        return self.reading.beside() | inside

    def require_config(self, arrays: Arrays) -> None:
        """Refuse a save that has no config, unless --like gives one."""
        if CONFIG in self.side_files or self.reading.like is not None:
            return
        step = step_of(self.store.url)
        raise NoArchitectureError(self.store.url, lambda: Unidentified(self.format, _chunks(arrays), iteration=step))

    def open(self, stored: Arrays) -> Checkpoint:
        """The checkpoint of these arrays. If some are an adapter's, it has those in `inline_adapter`."""
        arrays, adapter = inline.split(unwrapped(stored))
        if adapter and not any(".base_layer." in key for key in stored):
            raise InputError(f"{self.store.url} holds {ONLY_AN_ADAPTER}.")
        self.require_config(arrays)
        try:
            checkpoint = self._of_a_family(arrays)
        except NoFamilyError as error:
            checkpoint = by_key.read(self.store, self.side_files, arrays, self.reading, error)
        checkpoint.inline_adapter = adapter
        return self.finish(checkpoint)

    def _of_a_family(self, arrays: Arrays) -> Checkpoint:
        model = hf.described(self.store, self.side_files, lambda: arrays, self.reading)
        prefixed = hf.with_prefix(model, arrays)
        of_model = functools.partial(hf.in_any_spelling, model, reading=self.reading, store=self.store, any_head=True)
        checkpoint = with_parts(model, prefixed, of_model, saved_keys=value_head.KEYS)
        # A trainer's spelling is no release's, so the target gets the family's usual one.
        checkpoint.model = checkpoint.model._replace(family=model.family)
        checkpoint.arrays = checkpoint.arrays or prefixed
        return checkpoint

    def allow_own_format(self, checkpoint: Checkpoint) -> None:
        """Let a model without a family go back to this format, whose writer keeps the source's keys."""
        limit = checkpoint.model.formats
        if limit:
            wider = limit._replace(allowed=[*limit.allowed, self.format])
            checkpoint.model = checkpoint.model._replace(formats=wider)

    def finish(self, checkpoint: Checkpoint) -> Checkpoint:
        """Add what is known of the save to a checkpoint that was made of its arrays."""
        return dataclasses.replace(
            checkpoint,
            format=self.format,
            files=self.files,
            model=_with_dtype(checkpoint.model, checkpoint.main_dtype),
            dropped=checkpoint.dropped | {rule: sorted(keys) for rule, keys in self.dropped.items() if keys},
            warnings=list(checkpoint.model.warnings),
            iteration=step_of(self.store.url) or 0,
        )


def unwrapped(arrays: Arrays) -> dict[str, Array]:
    """The arrays under the keys that the bare model has. Refuses two that would then have one key."""
    saved_keys: dict[str, str] = {}
    for key, array in arrays.items():
        first = saved_keys.setdefault(_WRAPPERS.sub("", key), key)
        if first != key and arrays[first] != array:
            shorter, longer = sorted((first, key), key=len)
            raise InputError(
                f"The save holds both {shorter!r} and {longer!r}, which name one tensor, so it may hold two models. "
                "Save one alone."
            )
    return {bare: arrays[key] for bare, key in saved_keys.items()}


def _chunks(arrays: Arrays) -> list[list[Blob]]:
    """The chunks of each array that has any."""
    return [chunks for chunks in map(blobs, arrays.values()) if chunks]


def _with_dtype(model: Description, dtype: str) -> Description:
    """Give the config the weights' type. It is often the base model's, and the weights fp32 masters."""
    config = ModelConfig(model.config)
    if not config.has_dtype_key:
        return model
    return model._replace(config=config.with_dtype(dtype))
