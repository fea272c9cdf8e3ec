import pickle

import pytest

from reshard.errors import InputError
from reshard.storage import open_store
from reshard.storage.options import parse


def test_text_becomes_values_but_keys_stay_text():
    typed = {
        "anon": "False",
        "key": "12345",
        "secret": "true",
        "stall_timeout": "1.5",
        "client_kwargs": '{"verify": false}',
        "client_kwargs.region_name": "7",
        "config_kwargs.s3.addressing_style": "path",
    }
    assert parse(typed) == {
        "anon": False,
        "key": "12345",
        "secret": "true",
        "stall_timeout": 1.5,
        "client_kwargs": {"verify": False, "region_name": "7"},
        "config_kwargs": {"s3": {"addressing_style": "path"}},
    }


@pytest.mark.parametrize(
    ("url", "options", "says"),
    [
        ("s3://", {}, "names no bucket"),
        ("s3://b", {"client_kwargs": '{"aws_secret_access_key": hunter22'}, "not valid JSON"),
        ("s3://b", {"attempts": "many"}, "above zero"),
        ("s3://b", {"verify": "absent.pem"}, "CA bundle .*absent.pem: No such file"),
        ("s3://b", {"verify": __file__}, "holds no PEM certificate"),
        ("nonesuch://x", {}, "Protocol not known"),
        ("hf://model", {}, "hf://org/model"),
    ],
)
def test_bad_locations_are_refused_without_repeating_secrets(url, options, says):
    with pytest.raises(InputError, match=says) as refusal:
        open_store(url, options)
    assert "hunter22" not in str(refusal.value)


def test_a_store_shows_only_its_url():
    store = pickle.loads(pickle.dumps(open_store("s3a://bucket//a/b/", {"key": "me", "secret": "hunter22"})))
    assert repr(store) == "S3Store('s3://bucket/a/b')"


def test_equal_parts_are_automatic_for_r2():
    r2 = {"endpoint_url": "https://account.r2.cloudflarestorage.com"}  # opening a store sends nothing
    assert open_store("s3://b", r2).child("x").equal_parts
    assert open_store("s3://b", {"equal_parts": "true"}).equal_parts
    assert not open_store("s3://b").equal_parts


@pytest.mark.parametrize(
    ("url", "name", "nearest"),
    [
        ("s3://b", "endpoint", "endpoint_url"),
        ("s3://b", "region", "region_name"),
        ("s3://b", "aws_secret_access_key", "secret"),
        ("s3://b", "atempts", "attempts"),
        ("s3://b", "client_kwargs.region", "client_kwargs.region_name"),
        ("s3://b", "config_kwargs.read-timeout", "config_kwargs.read_timeout"),
        ("gs://b", "tokn", "token"),
        ("az://b", "acount_name", "account_name"),
        ("hf://org/model", "tokn", "token"),
        ("memory://b", "stall_timout", "stall_timeout"),
    ],
)
def test_a_misspelt_option_names_the_nearest(url, name, nearest):
    with pytest.raises(InputError, match=rf"no option '{name}'\. The nearest is {nearest}\.$") as refusal:
        open_store(url, {name: "hunter22"})
    assert "hunter22" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "name", "value", "wanted"),
    [
        ("s3://b", "requester_pays", "no", "true or false"),
        ("s3://b", "anon", "off", "true or false"),
        ("s3://b", "equal_parts", "no", "true or false"),
        ("s3://b", "client_kwargs", "hunter22", "a JSON object"),
        ("s3://b", "config_kwargs", "5", "a JSON object"),
        ("s3://b", "config_kwargs.s3", "path", "a JSON object"),
        ("s3://b", "s3_additional_kwargs", "hunter22", "a JSON object"),
        ("s3://b", "session", "hunter22", "a botocore session"),
        ("hf://org/model", "endpoint", "8080", "a URL"),
    ],
)
def test_an_option_of_the_wrong_kind_is_refused(url, name, value, wanted):
    with pytest.raises(InputError, match=f"option {name} must be {wanted}") as refusal:
        open_store(url, {name: value})
    assert "hunter22" not in str(refusal.value)


def test_a_switch_may_be_one_or_zero():
    assert open_store("s3://b", {"equal_parts": "1"}).equal_parts
    assert not open_store("s3://b", {"equal_parts": "0"}).equal_parts


def test_none_stands_for_an_option_that_is_not_given():
    defaults = dict.fromkeys(("client_kwargs", "config_kwargs", "session", "anon"))
    assert open_store("s3://b", defaults).url == "s3://b"
