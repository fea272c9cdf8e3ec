"""--vocab-size: more rows in the embedding and the head, or fewer."""

import dataclasses

from reshard.errors import InputError, some
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.describe import with_text_keys
from reshard.formats.edits.common import require_family, restated, text_part
from reshard.formats.stored import LORA_A, Part, Stored
from reshard.formats.tokens import token_ids
from reshard.model import logical_tensors
from reshard.ops.tables import NewRows

_TABLES = ("embed", "head")


def resized(source: Checkpoint, rows: int) -> Checkpoint:
    require_family(source, "--vocab-size")
    old, text = source.model.arch.vocab, text_part(source.model.config)
    if rows == old:
        return source
    # transformers builds no embedding whose padding row lies outside it.
    padding = {"pad_token_id": None} if type(text.get("pad_token_id")) is int and text["pad_token_id"] >= rows else {}
    model = with_text_keys(source.model, vocab_size=rows, **padding)
    before, after = logical_tensors(source.model.arch), logical_tensors(model.arch)
    tables = [name for name in before if before[name] != after[name]]
    if others := [name for name in tables if name not in _TABLES]:
        raise InputError(
            f"--vocab-size would also resize {some(others)}, whose new rows no mean can give. Leave it out."
        )
    if packed := [name for name in source.quantised if name.partition("#")[0] in tables]:
        raise InputError(
            f"--vocab-size cannot resize {some(packed)}, which is quantised. Convert with --dtype bf16 first."
        )
    if rows > old:
        updates = {name: (*source.updates.get(name, ()), NewRows(before[name])) for name in tables}
        return dataclasses.replace(restated(source, model), updates=source.updates | updates)
    lost = [token[:40] for token, number in token_ids(model.side_files).items() if rows <= number < old]
    notes = [f"--vocab-size cuts the rows of {some(lost)}, which the tokenizer still has."] * bool(lost)
    notes += ["--vocab-size cuts the row of pad_token_id, so the config now has none."] * bool(padding)
    cut = [name for name in source.tensors if name.partition("#")[0] in tables and not name.endswith(LORA_A)]
    tensors = {
        name: Stored(whole.dtype, (rows, *whole.shape[1:]), [*filter(None, (_above(p, rows) for p in whole.parts))])
        for name, whole in zip(cut, map(source.tensors.__getitem__, cut), strict=True)
    }
    replicas = [
        replica._replace(part=part)
        for replica in source.replicas
        if (part := _above(replica.part, rows) if replica.part.piece.tensor in cut else replica.part)
    ]
    dropped = source.dropped | {f"rows {rows} to {old - 1}, which --vocab-size cuts": tables}
    return dataclasses.replace(
        restated(source, model, *notes), tensors=source.tensors | tensors, replicas=replicas, dropped=dropped
    )


def _above(part: Part, rows: int) -> Part | None:
    box = part.piece.box
    return part._replace(piece=part.piece.part(box._replace(bottom=min(box.bottom, rows)))) if box.top < rows else None
