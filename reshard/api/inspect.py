"""reshard.inspect"""

import dataclasses
from collections import Counter
from typing import Unpack

from reshard.api import optimizer, sizes
from reshard.api.options import Location, SourceOptions, check
from reshard.api.results import Inspection
from reshard.api.sources import open_source
from reshard.formats.megatron.identify import NoArchitectureError
from reshard.formats.megatron.outline import outline
from reshard.formats.unpublished import failed_checks


def inspect(ckpt: Location, **options: Unpack[SourceOptions]) -> Inspection:
    """Describe a checkpoint from its headers. One that is not whole raises InputError, which says what it lacks."""
    check(options, SourceOptions)
    try:
        checkpoint = open_source(ckpt, options)
    except NoArchitectureError as error:
        return _as_stored(error)
    arch = checkpoint.model.arch
    parameters, tensors, _ = sizes.count(checkpoint.model)
    return Inspection(
        path=checkpoint.store.url,
        format=checkpoint.format,
        family=checkpoint.model.family.model_type,
        complete=True,
        parameters=parameters,
        tensors=tensors,
        bytes=sizes.weight_bytes(checkpoint),
        dtypes=dict(Counter(tensor.dtype for tensor in checkpoint.tensors.values()).most_common()),
        layers=arch.layers,
        mtp_layers=arch.mtp_layers,
        experts=arch.experts,
        vocab_size=arch.vocab,
        layout=dataclasses.asdict(checkpoint.layout) if checkpoint.layout else None,
        iteration=checkpoint.iteration or None,
        details=checkpoint.details,
        optimizer=optimizer.summary(checkpoint),
        dropped=sizes.dropped_counts(checkpoint),
        warnings=checkpoint.warnings + failed_checks(checkpoint.store),
    )


def _as_stored(unknown: NoArchitectureError) -> Inspection:
    found = outline(unknown.store, unknown.store.files())
    return Inspection(
        path=unknown.store.url,
        format=found.format,
        family=None,
        complete=None,
        parameters=None,
        tensors=len(found.arrays),
        bytes=sum(blob.nbytes for chunks in found.arrays for blob in chunks),
        dtypes=dict(Counter(chunks[0].dtype for chunks in found.arrays).most_common()),
        layers=None,
        mtp_layers=None,
        experts=None,
        vocab_size=None,
        layout=dataclasses.asdict(found.layout) if found.layout else None,
        iteration=found.iteration,
        details={},
        optimizer=None,
        dropped={},
        warnings=[str(unknown)],
    )
