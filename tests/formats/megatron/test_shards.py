"""torch_dist's files are large, and are written in parts that need nothing of each other."""

import io
import json
import pickle
import zipfile

import pytest

import reshard
from reshard.errors import StorageError
from reshard.formats.megatron.torch_dist import shards
from reshard.storage import open_store
from tests.support import plain_model, weights
from tests.support.presets import PRESETS
from tests.support.proxy import first
from tests.support.trials import digests, settings


def sizes(folder):
    return [path.stat().st_size for path in folder.glob("*/__*_0.distcp")]


def joins_parts(request):
    return request.writes and "uploadId" in request.query and "partNumber" not in request.query


@pytest.fixture
def one_file(monkeypatch):
    """A small model fills a file as a large one does."""
    monkeypatch.setattr(shards, "LEAST_FILES", 1)


def test_a_large_model_has_files_of_the_size_that_is_asked_for(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["llama-3.1-405b"] | {"num_hidden_layers": 24}))
    for options, size in (({}, 5e9), ({"max_shard_size": "1GB"}, 1e9)):
        plan = reshard.plan(tmp_path, "megatron", tp=8, **options)
        assert plan.write_bytes / size <= plan.files <= 1.07 * plan.write_bytes / size + 10


def test_a_smaller_one_has_enough_files_for_the_read_back_to_overlap(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["qwen3-235b"] | {"num_hidden_layers": 1}))
    assert 16 <= reshard.plan(tmp_path, "megatron").files <= 32 + 10


def test_no_file_is_larger_than_the_limit(tmp_path):
    source = plain_model.save(tmp_path / "hf", layers=1)
    reshard.convert(source, tmp_path / "out", "megatron", tp=2, max_shard_size="1500KB")
    assert 1e6 < max(sizes(tmp_path / "out")) <= 1.5e6


def test_each_chunk_of_a_file_in_parts_is_a_sound_zip(tmp_path, one_file):
    source = plain_model.save(tmp_path / "hf", layers=2)
    reshard.convert(source, tmp_path / "out", "megatron", tp=2, memory_per_worker="16MiB")
    assert len(sizes(tmp_path / "out")) == 1
    folder = tmp_path / "out/iter_0000001"
    for place in pickle.loads((folder / ".metadata").read_bytes()).storage_data.values():
        with (folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            assert zipfile.ZipFile(io.BytesIO(file.read(place.length))).testzip() is None


def test_a_store_that_would_copy_parts_gets_a_file_for_each(tmp_path, one_file):
    source = plain_model.save(tmp_path / "hf", layers=4)
    target = f"memory://{tmp_path.name}/out"
    assert reshard.convert(source, target, **settings("megatron")).verify["ok"]
    assert sum(path.endswith("_0.distcp") for path in open_store(target).files()) > 1


@pytest.mark.slow
def test_a_bucket_joins_the_parts_and_a_stopped_job_keeps_its_own(tmp_path, one_file, bucket, proxy):
    source = plain_model.save(tmp_path / "hf", layers=6)
    reshard.convert(source, tmp_path / "disk", **settings("megatron"))
    options = settings("megatron", dst_options=proxy.options, workers=1)
    proxy.rule = first(9, "denied", joins_parts)
    with pytest.raises(StorageError):
        reshard.convert(source, f"{bucket.url}/out", **options)
    proxy.reset()
    assert reshard.convert(source, f"{bucket.url}/out", **options).resumed_bytes > 40e6
    assert digests((bucket, "out")) == digests(tmp_path / "disk")


def test_an_output_with_a_file_for_each_part_opens_and_is_brought_up_to_date(tmp_path, monkeypatch):
    source = plain_model.save(tmp_path / "hf", layers=2)
    options = {"to": "megatron", "memory_per_worker": "16MiB"}
    reshard.convert(source, tmp_path / "out", **options)
    assert len(sizes(tmp_path / "out")) > 5
    monkeypatch.setattr(shards, "LEAST_FILES", 1)
    monkeypatch.setattr("reshard.run.identity._code", lambda: "a later release")
    assert reshard.verify(source, tmp_path / "out").ok
    assert reshard.convert(source, tmp_path / "out", **options).verify["ok"]
    assert len(sizes(tmp_path / "out")) == 1
    reshard.convert(tmp_path / "out", tmp_path / "back", "hf")
    weights.assert_same(tmp_path / "back", source)
