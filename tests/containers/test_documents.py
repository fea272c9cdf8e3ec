"""JSON and YAML that were written to do harm."""

import pytest

from reshard.containers.documents import MAX_DEPTH, json_object, yaml_document
from reshard.errors import InputError


def nested(depth):
    return b'{"a":' * (depth - 1) + b"{}" + b"}" * (depth - 1)


@pytest.mark.parametrize("parse", [json_object, yaml_document])
def test_depth_is_limited(parse):
    assert list(parse(nested(MAX_DEPTH - 1), "file")) == ["a"]
    for depth in (MAX_DEPTH + 1, 900, 100_000):
        with pytest.raises(InputError, match=r"^file is "):
            parse(nested(depth), "file")


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_aliases_cannot_stand_for_billions_of_values(form):
    lines = ["a0: &a0 {k: 1}", *(f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12))]
    assert len(yaml_document("\n".join(lines[:3]).encode(), "file")) == 3
    with pytest.raises(InputError, match="too large"):
        yaml_document("\n".join(lines).encode(), "file")


@pytest.mark.parametrize("text", ["&a [*a]", "a: !!bool x", "a: !!timestamp x", "a: !!int ''", "a: 2020-13-01"])
def test_values_that_cannot_be_built_are_refused(text):
    with pytest.raises(InputError, match="not valid YAML"):
        yaml_document(text.encode(), "file")


def test_a_bom_and_crlf_change_nothing():
    assert yaml_document(b"\xef\xbb\xbfa:\r\n\r\n  b: true\r\n", "file") == {"a": {"b": True}}
    assert json_object(b'\xef\xbb\xbf{"a":\r\n1}\r\n\r\n', "file") == {"a": 1}
