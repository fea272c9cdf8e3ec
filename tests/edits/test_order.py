import pkgutil

import reshard
from reshard.api.options import parse
from reshard.options.table import OPTIONS
from tests.support import tiny


def test_each_row_that_names_an_edit_names_a_function_in_edits():
    functions = [pkgutil.resolve_name(option.edit) for option in OPTIONS.values() if option.edit]
    assert functions
    assert all(function.__module__.startswith("reshard.edits.") for function in functions)


def test_edits_are_made_and_recorded_in_the_order_of_their_rows(tmp_path):
    source = tiny.save(tmp_path, "llama")
    rows = reshard.inspect(source).vocab_size + 8
    # The id is valid only once the vocabulary has grown.
    asked = parse("plan", source, {"to": "hf", "set": {"pad_token_id": rows - 1}, "vocab_size": rows, "layers": "0"})
    edited = asked.source.open()
    assert list(edited.edits) == ["layers", "vocab_size", "set"]
    assert edited.model.config["pad_token_id"] == rows - 1
