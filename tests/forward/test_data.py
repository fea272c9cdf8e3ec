import pytest

from reshard.errors import InputError
from reshard.forward.data import Document, parse, samples

GOOD = b'{"input_ids": [1, 2]}\n\n'


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b"{broken", "is not JSON"),
        (b"[1, 2]", "not a JSON object"),
        (b'{"text": 5}', "neither input_ids nor"),
        (b'{"text": "a", "labels": [1]}', "labels but no input_ids"),
        (b'{"input_ids": [1, 2.5]}', "input_ids that are not"),
        (b'{"input_ids": [1, true]}', "input_ids that are not"),
        (b'{"input_ids": [1, 2], "labels": "ab"}', "labels that are not"),
        (b'{"input_ids": [1, 2], "labels": [1]}', "2 input_ids and 1 labels"),
        (b'{"input_ids": [1, 10]}', "token id 10"),
        (b'{"input_ids": [-100, 1]}', "token id -100"),
        (b'{"input_ids": [1, 2], "labels": [1, -1]}', "token id -1"),
        (b'{"text": "\xff"}', "not UTF-8"),
    ],
)
def test_a_bad_line_is_named_by_its_number(line, words):
    with pytest.raises(InputError, match=rf"d\.jsonl, line 3, .*{words}"):
        list(samples(parse(GOOD + line, "d.jsonl"), 10, 8))


def test_text_and_json_lines_are_told_apart():
    assert parse(b"one\ntwo\n", "book") == [Document("book", "one\ntwo\n")]
    assert parse(b"{a}", "book.txt") == [Document("book.txt", "{a}")]
    assert [document.text for document in parse('{"text": "a\u2028b"}\r\n'.encode(), "book")] == ["a\u2028b"]
    with pytest.raises(InputError, match="empty"):
        parse(b" \n", "book")


def test_windows_predict_every_token_but_the_first_once():
    cut = list(samples([Document("d", ids=list(range(8)))], 10, 3))
    assert cut == [([0, 1, 2], [1, 2, 3]), ([3, 4, 5], [4, 5, 6]), ([6], [7])]
