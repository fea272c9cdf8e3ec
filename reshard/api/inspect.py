"""reshard.inspect"""

import dataclasses
import itertools
from collections import Counter
from typing import Unpack

from reshard import gaps
from reshard.api.options import parse
from reshard.api.results import Inspection
from reshard.checkpoint.outline import NoArchitectureError
from reshard.formats.hf.from_config import count
from reshard.options.keywords import InspectKeywords
from reshard.sources.locations import Location
from reshard.sources.unpublished import failed_checks


def inspect(ckpt: Location, **options: Unpack[InspectKeywords]) -> Inspection:
    """Describe a checkpoint from its headers. One that is not whole raises InputError, which says what it lacks."""
    asked = parse("inspect", ckpt, options)
    try:
        checkpoint = asked.source.open()
    except NoArchitectureError as error:
        return _as_stored(error)
    asked.require_rope_order_applies(checkpoint.format)
    arch = checkpoint.model.arch
    sized = arch.layers or arch.vision  # or else only its keys are known
    parameters, tensors, _ = count(checkpoint.model)
    return Inspection(
        path=checkpoint.store.url,
        format=checkpoint.format,
        family=checkpoint.model.family_name,
        complete=True,
        parameters=parameters,
        tensors=tensors,
        bytes=checkpoint.nbytes,
        dtypes=dict(Counter(tensor.dtype for tensor in checkpoint.stored.values()).most_common()),
        layers=arch.layers if sized else None,
        mtp_layers=arch.mtp_layers if sized else None,
        experts=arch.experts if sized else None,
        vocab_size=arch.vocab if sized else None,
        layout=dataclasses.asdict(checkpoint.layout) if checkpoint.layout else None,
        iteration=checkpoint.iteration or None,
        details=checkpoint.details.as_text(),
        optimizer=checkpoint.optimizer.summary() if checkpoint.optimizer else None,
        dropped=checkpoint.dropped_counts,
        warnings=checkpoint.warnings + failed_checks(checkpoint.store),
        differences=gaps.rows(checkpoint.all_gaps, ()),
    )


def _as_stored(unknown: NoArchitectureError) -> Inspection:
    stored = unknown.outline()
    return Inspection(
        path=unknown.url,
        format=stored.format,
        family=None,
        complete=None,
        parameters=None,
        tensors=len(stored.arrays),
        bytes=sum(blob.nbytes for blob in itertools.chain(*stored.arrays)),
        dtypes=dict(Counter(chunks[0].dtype for chunks in stored.arrays).most_common()),
        layers=None,
        mtp_layers=None,
        experts=None,
        vocab_size=None,
        layout=dataclasses.asdict(stored.layout) if stored.layout else None,
        iteration=stored.iteration,
        details={},
        optimizer=None,
        dropped={},
        warnings=[str(unknown)],
    )
