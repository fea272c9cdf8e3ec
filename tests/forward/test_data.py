import json

import pytest

from reshard.errors import InputError
from reshard.forward.driver.data import Document, parse, samples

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
        (b'{"text": "a", "attention_mask": [1]}', "attention_mask but no input_ids"),
        (b'{"input_ids": [1, 2], "attention_mask": [1]}', "attention_mask, and that is not"),
        (b'{"input_ids": [1, 2], "attention_mask": [1, 2]}', "attention_mask, and that is not"),
        (b'{"input_ids": [1, 2], "attention_mask": [[1, 0], [1, 1]]}', "attention_mask, and that is not"),
        (b'{"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}', "position_ids that do not count"),
        (b'{"input_ids": [1, 2], "loss_mask": [1, 0]}', "'loss_mask', which would change"),
        (b'{"input_ids": [1, 2], "shift_labels": [2, -100]}', "'shift_labels', which would change"),
        (b'{"input_ids": [1, 2], "seq_lengths": [1, 1]}', "'seq_lengths', which would change"),
        (b'{"input_ids": [1, 2], "token_type_ids": [0, 1]}', "'token_type_ids', which would change"),
        (b'{"text": "a", "sample_weight": 2}', "'sample_weight', which would change"),
        (b'{"text": "\xff"}', "not UTF-8"),
        (rb'{"text": "cut short \ud83d"}', r"half of a character, \\ud83d"),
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


@pytest.mark.parametrize(
    ("line", "labels"),
    [
        ({"input_ids": [5, 6, 7, 0, 0], "attention_mask": [1, 1, 1, 0, 0]}, [6, 7]),
        ({"input_ids": [99, 5, 6, 7], "attention_mask": [False, True, True, True]}, [6, 7]),
        ({"input_ids": [5, 0, 6, 7], "attention_mask": [1, 0, 1, 1], "position_ids": [0, 1, 1, 2]}, [6, 7]),
        ({"input_ids": [0, 5, 6, 7, 0], "attention_mask": [0, 1, 1, 1, 0], "labels": [0, 5, -100, 7, 0]}, [-100, 7]),
        ({"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "completion_mask": [0, 0, 1, 1]}, [-100, 7]),
        ({"input_ids": [5, 6, 7], "assistant_masks": [0, 1, 0]}, [6, -100]),
        ({"input_ids": [5, 6, 7], "token_type_ids": [0, 0, 0], "loss_mask": None, "id": 3, "url": "a"}, [6, 7]),
    ],
)
def test_padding_is_dropped_and_only_marked_tokens_count(line, labels):
    assert list(samples(parse(json.dumps(line).encode(), "d.jsonl"), 10, 8)) == [([5, 6], labels)]
