"""The edits that the user asked for."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.edits.fill import require_filled
from reshard.edits.layers import cut
from reshard.edits.settings import with_settings
from reshard.edits.vocabulary import resized
from reshard.formats.hf.engine_config import mended


class Edits(NamedTuple):
    """Under the names of their flags."""

    layers: tuple[int, ...] = ()
    vocab_size: int | None = None
    set: Mapping[str, Any] = {}

    def apply(self, source: Checkpoint) -> Checkpoint:
        source = cut(source, self.layers) if self.layers else source
        require_filled(source)
        source = resized(source, self.vocab_size) if self.vocab_size else source
        source = with_settings(source, self.set) if self.set else source
        if self.layers or self.set:  # so that a config that travels with a Megatron checkpoint is right too
            config, _ = mended(source.model)
            source = dataclasses.replace(source, model=source.model._replace(config=config))
        given = {name: value for name, value in self._asdict().items() if value}
        return dataclasses.replace(source, edits=source.edits | given) if given else source
