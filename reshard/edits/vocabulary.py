"""--vocab-size: more rows in the embedding and the head, or fewer."""

import dataclasses
from collections.abc import Mapping

from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.checkpoint.describe import with_gap, with_text_keys
from reshard.checkpoint.tensors import LORA_A, Stored
from reshard.checkpoint.tokenizer import Tokenizer
from reshard.config import ModelConfig
from reshard.edits.allowed import require_no_new_conflict
from reshard.edits.common import flattened, require_family, restated, with_document
from reshard.edits.generation import GENERATION, ids_in, is_token_key
from reshard.edits.state import selected, with_stale_state
from reshard.errors import InputError, some
from reshard.model import logical_tensors
from reshard.ops.tables import NewRows
from reshard.pieces import Piece

_TABLES = ("embed", "head")
_PADDING = "pad_token_id"


def resized(source: Checkpoint, rows: int) -> Checkpoint:
    require_family(source, "--vocab-size")
    old = source.model.arch.vocab
    if rows == old:
        return source
    model = with_text_keys(source.model, vocab_size=rows)
    before = logical_tensors(source.model.arch)
    after = logical_tensors(model.arch)
    tables = [name for name in before if before[name] != after[name]]
    if others := [name for name in tables if name not in _TABLES]:
        raise InputError(
            f"--vocab-size would also resize {some(others)}, whose new rows no mean can give. Leave it out."
        )
    if packed := [name for name in source.quantised if name.partition("#")[0] in tables]:
        raise InputError(
            f"--vocab-size cannot resize {some(packed)}, which is quantised. Convert with --dtype bf16 first."
        )
    if rows < old:
        return _shrunk(source, model, tables)
    updates = {name: (*source.updates.get(name, ()), NewRows(before[name])) for name in tables}
    grown = dataclasses.replace(restated(source, model), updates=source.updates | updates)
    return with_stale_state(grown, "The rows that --vocab-size adds have none.")


def _shrunk(source: Checkpoint, model: Description, tables: list[str]) -> Checkpoint:
    rows = model.arch.vocab
    cut_ids = range(rows, source.model.arch.vocab)

    def has_a_row_for_each_token(name: str) -> bool:
        return name.partition("#")[0] in tables and not name.endswith(LORA_A)

    def edit_piece(piece: Piece) -> Piece | None:
        if not has_a_row_for_each_token(piece.tensor):
            return piece
        if piece.box.top >= rows:
            return None
        return piece.part(piece.box._replace(bottom=min(piece.box.bottom, rows)))

    def edit_tensors(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
        edited = dict(tensors)
        for name in filter(has_a_row_for_each_token, tensors):
            whole = tensors[name]
            parts = [part._replace(piece=piece) for part in whole.parts if (piece := edit_piece(part.piece))]
            edited[name] = Stored(whole.dtype, (rows, *whole.shape[1:]), parts)
        return edited

    unpadded = _without_padding(model, cut_ids)
    require_no_new_conflict(source.model, unpadded, "--vocab-size")
    notes = []
    if unpadded is not model:
        notes.append(f"--vocab-size cuts the row of {_PADDING}, so the model now has none.")
    made = restated(selected(source, edit_tensors, edit_piece), _with_lost_tokens(unpadded, cut_ids), *notes)
    dropped = source.dropped | {f"rows {rows} to {cut_ids[-1]}, which --vocab-size cuts": tables}
    return dataclasses.replace(made, dropped=dropped)


def _without_padding(model: Description, cut_ids: range) -> Description:
    """transformers builds no embedding whose padding row lies outside it, and cannot pad a batch with that row."""
    stated = [*ids_in(model.config.get(_PADDING)), *ids_in(ModelConfig(model.config).language.get(_PADDING))]
    if any(number in cut_ids for number in stated):
        model = with_text_keys(model, pad_token_id=None)
    generation = model.side_files.document(GENERATION) or {}
    if any(number in cut_ids for number in ids_in(generation.get(_PADDING))):
        model = with_document(model, GENERATION, generation | {_PADDING: None})
    return model


def _with_lost_tokens(model: Description, cut_ids: range) -> Description:
    """A gap for whatever still names a row that is cut."""
    lost = [token[:40] for token, number in Tokenizer(model.side_files).ids.items() if number in cut_ids]
    if lost:
        sentence = f"--vocab-size cuts the rows of {some(lost)}, which the tokenizer still has: such a text will fail."
        model = with_gap(model, "cut_tokens", sentence)
    for document in (model.config, model.side_files.document(GENERATION) or {}):
        for path, value in flattened(document).items():
            key = path.rpartition(".")[2]
            if is_token_key(key) and any(number in cut_ids for number in ids_in(value)):
                model = with_gap(model, "cut_tokens", f"--vocab-size cuts a row that {key[:80]!r} names.")
    return model
