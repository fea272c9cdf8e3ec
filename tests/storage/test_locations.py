"""Locations that are refused before anything is opened. No test here sends a request."""

import os
import zipfile
from pathlib import Path

import pytest

from reshard.errors import InputError
from reshard.storage import check_location, open_store


@pytest.mark.parametrize(
    "url",
    [
        "s3://me:hunter22@b/x",
        "s3://me:a/hunter22@b/x",
        "gs://hunter22@b/x",
        "hf://hunter22@org/model",
        "az://c/x?sig=hunter22",
        "http://hunter22@127.0.0.1/model",
        " HTTPS://hunter22:@127.0.0.1/model",
        "https://127.0.0.1/model#access_token=hunter22",
        "sftp://me%3Ahunter22@127.0.0.1/model",
        "nonesuch://hunter22@127.0.0.1/model",
        "file://me:hunter22@127.0.0.1/model",
        "zip://models/hf::http://me:hunter22@127.0.0.1/a.zip",
        "zip://a::simplecache::https://hunter22@127.0.0.1/a.zip",
        "tar://a/b::zip://c/d.tar::ftp://me:hunter22::x@127.0.0.1/a.zip",
        "zip://a/b::http:/me:hunter22@127.0.0.1/a.zip",
        "file:///a::http://me:hunter22@127.0.0.1/a.zip",
    ],
)
def test_a_url_with_a_secret_is_refused_without_repeating_it(url):
    with pytest.raises(InputError, match=r"holds a password.*--src-option") as refusal:
        check_location(url)
    assert "hunter22" not in str(refusal.value)
    with pytest.raises(InputError, match="holds a password"):
        open_store(url)


def test_a_query_that_ends_up_in_a_files_name_is_refused_too():
    with pytest.raises(InputError, match="holds a password") as refusal:
        open_store("memory://bucket").get("data.jsonl?sv=1&sig=hunter22")
    assert "hunter22" not in str(refusal.value)
    assert open_store("memory://bucket").get("config.json?download=true") is None


@pytest.mark.parametrize(
    "location",
    [
        "abfs://container@account.dfs.core.windows.net/x",
        "sftp://me@127.0.0.1:22/x",
        "hf://org/model@refs/pr/1",
        "s3://bucket/run:1/a@b",
        "zip://a@b::http://[::1]:80/a.zip",
        "file:///runs/a:b@c?",
        "runs/12:30/x",
        "/runs/step:/x",
    ],
)
def test_names_that_only_look_like_it_are_accepted(location):
    assert check_location(location) is None


@pytest.mark.parametrize(
    "url", ["s3://bucket/x", "hf://org/model", "nonesuch://x", "simplecache::gs://b/x", "https://me:hunter22@127.0.0.1"]
)
def test_what_pathlib_makes_of_a_url_is_refused(url):
    with pytest.raises(InputError, match=r"with one slash, which is what pathlib") as refusal:
        open_store(Path(url))
    assert "hunter22" not in str(refusal.value)


def test_so_is_its_absolute_path_until_such_a_folder_exists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="make it and give its full path"):
        open_store(os.path.abspath("s3://bucket/x"))
    os.mkdir("s3:")
    open_store(os.path.abspath("s3://bucket/x")).put("file", b"x")
    assert Path("s3:/bucket/x/file").read_bytes() == b"x"


def test_a_chained_url_keeps_its_chain_in_a_folder_below(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("model/sub/file", "x")
    assert open_store(f"zip://model::file://{tmp_path}/a.zip").child("sub").get("file") == b"x"
