"""--vocab-size: more rows in the embedding and the head, or fewer."""

import dataclasses

from reshard import gap_names
from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.checkpoint.describe import with_gap, with_text_keys
from reshard.checkpoint.tensors import LogicalTensor
from reshard.checkpoint.tokenizer import Tokenizer
from reshard.config import ModelConfig, flattened
from reshard.edits.allowed import require_no_new_conflict
from reshard.edits.common import require_family, restated, with_document
from reshard.edits.generation import GENERATION, ids_in, is_token_key
from reshard.edits.selection import TensorSelection, selected, with_stale_state
from reshard.errors import InputError, some
from reshard.model import logical_tensors
from reshard.ops.tables import NewRows

_TABLES = ("embed", "head")  # the last words of their names, since an MTP layer may have a head
_PADDING = "pad_token_id"


def resized(source: Checkpoint, rows: int) -> Checkpoint:
    require_family(source, "--vocab-size")
    old = source.model.arch.vocab
    if rows == old:
        return source
    if scored := source.model.arch.get("constants.scored_tokens"):
        raise InputError(
            f"--vocab-size cannot add or remove a token of this model, which scores its first {scored} "
            "(unpadded_vocab_size) however many rows it has. Leave it out."
        )
    model = with_text_keys(source.model, vocab_size=rows)
    before = logical_tensors(source.model.arch)
    after = logical_tensors(model.arch)
    tables = [name for name in before if before[name] != after[name]]
    if others := [name for name in tables if name.rpartition(".")[2] not in _TABLES]:
        raise InputError(
            f"--vocab-size would also resize {some(others)}, whose new rows no mean can give. Leave it out."
        )
    packed = [name for name in tables if _is_quantised(source.tensors[name])]
    if packed:
        raise InputError(
            f"--vocab-size cannot resize {some(packed)}, which is quantised. Convert with --dtype bf16 first."
        )
    if rows < old:
        return _shrunk(source, model, tables)
    new_rows = {name: source.tensors[name].updated(NewRows(before[name])) for name in tables}
    grown = dataclasses.replace(restated(source, model), tensors={**source.tensors, **new_rows})
    return with_stale_state(grown, "The rows that --vocab-size adds have none.")


def _is_quantised(table: LogicalTensor) -> bool:
    """Whether it is, or its like in any other source of an average."""
    return any(tensor.is_quantised for _, tensor in table.with_operands(""))


def _shrunk(source: Checkpoint, model: Description, tables: list[str]) -> Checkpoint:
    rows = model.arch.vocab
    cut_ids = range(rows, source.model.arch.vocab)
    unpadded = _without_padding(model, cut_ids)
    require_no_new_conflict(source.model, unpadded, "--vocab-size")
    warnings = []
    if unpadded is not model:
        warnings.append(f"--vocab-size cuts the row of {_PADDING}, so the model now has none.")
    shrunk = restated(
        selected(source, TensorSelection(rows=dict.fromkeys(tables, rows))),
        _with_lost_tokens(unpadded, cut_ids),
        *warnings,
    )
    dropped = source.dropped | {f"rows {rows} to {cut_ids[-1]}, which --vocab-size cuts": tables}
    return dataclasses.replace(shrunk, dropped=dropped)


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
        model = with_gap(model, gap_names.CUT_TOKENS, sentence)
    for document in (model.config, model.side_files.document(GENERATION) or {}):
        for path, value in flattened(document).items():
            key = path.rpartition(".")[2]
            if is_token_key(key) and any(number in cut_ids for number in ids_in(value)):
                model = with_gap(model, gap_names.CUT_TOKENS, f"--vocab-size cuts a row that {key[:80]!r} names.")
    return model
