"""Whole conversions on each kind of store."""

import hashlib
import json
import logging
import shutil
from unittest import mock

import pytest
from click.testing import CliRunner

import reshard
from reshard.cli.app import app
from reshard.errors import InputError, StorageError
from reshard.storage import open_store
from tests.support import plain_model
from tests.support.hub import mock_hub
from tests.support.minio import s3_server
from tests.support.proxy import conditional, equal_parts_only, first
from tests.support.trials import digests, settings

pytestmark = pytest.mark.slow
LEGACY = "megatron-legacy"


def weights(found):
    """The manifest names the source, which differs from the reference's."""
    return {name: value for name, value in found.items() if name != "reshard.json"}


def last_parts(request):
    return request.query.get("partNumber") == ["3"]


def test_two_endpoints_with_their_own_keys_and_no_secret_anywhere(model, references, bucket, proxy, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    with s3_server(tmp_path / "second", key="second-key", secret="second-secret") as server:
        other = server.new_bucket()
        command = ["convert", other.upload(model, "in"), f"{bucket.url}/out", "--to", LEGACY, "--tp", "2", "--json"]
        command += ["--memory-per-worker", "128MiB", "--report", str(tmp_path / "report.html"), *other.flags("src")]
        command += [word for key, value in proxy.options.items() for word in ("--dst-option", f"{key}={value}")]
        proxy.rule = first(9, "denied", last_parts)
        denied = CliRunner().invoke(app, command)
        journal = bucket.contents("out")
        proxy.reset()
        finished = CliRunner().invoke(app, command)
    assert (denied.exit_code, finished.exit_code) == (3, 0), finished.exception
    assert f"Cannot write the target {bucket.url}/out/iter_0000001/mp_rank_0" in denied.stderr
    assert json.loads(finished.stdout)["resumed_bytes"] > 20e6
    assert weights(digests((bucket, "out"))) == weights(references[LEGACY])
    assert journal
    said = denied.output + finished.output + caplog.text + (tmp_path / "report.html").read_text()
    everything = b"".join([said.encode(), *journal.values(), *bucket.contents("out").values()])
    for secret in ("second-key", "second-secret", bucket.options["secret"]):
        assert secret.encode() not in everything


def test_write_access_is_tested_before_any_work(model, bucket, proxy):
    proxy.rule = lambda request: "denied" if request.writes else None
    with pytest.raises(StorageError, match=f"Cannot write the target {bucket.url}/out/.*AccessDenied"):
        reshard.convert(model, f"{bucket.url}/out", **settings("hf", dst_options=proxy.options))
    assert proxy.injected == {"denied": 3}  # the probe's two writes and its deletion, each tried once


def test_a_source_object_overwritten_in_mid_job_stops_it(model, bucket, proxy, tmp_path):
    source, other = bucket.upload(model, "in"), plain_model.save(tmp_path, seed=1)
    proxy.after = lambda request: request.writes and "claim" in request.key and bucket.upload(other, "in")
    with pytest.raises(InputError, match=r"in/model\.safetensors changed while it was being read"):
        reshard.convert(
            source, f"{bucket.url}/out", **settings("hf", src_options=bucket.options, dst_options=proxy.options)
        )
    assert all(name.startswith(".reshard/") for name in bucket.names("out"))


def test_clean_aborts_uploads_whose_ids_were_never_recorded_and_nobody_elses(model, bucket, proxy):
    lose_an_id, deny = (
        first(1, "lost_reply", lambda request: "uploads" in request.query),
        first(9, "denied", last_parts),
    )
    proxy.rule = lambda request: lose_an_id(request) or deny(request)
    with pytest.raises(StorageError):
        reshard.convert(model, f"{bucket.url}/out", **settings(LEGACY, dst_options=proxy.options))
    bucket.client.put_object(Bucket=bucket.name, Key="out/notes.txt", Body=b"mine")
    theirs = bucket.client.create_multipart_upload(Bucket=bucket.name, Key="out/theirs")["UploadId"]
    assert reshard.clean(f"{bucket.url}/out", dst_options=bucket.options).aborted_uploads == 3
    assert (bucket.names(), bucket.open_uploads()) == (["out/notes.txt"], [("out/theirs", theirs)])


def test_a_job_that_may_not_list_uploads_still_resumes(model, references, bucket, proxy, caplog):
    deny = first(2, "denied", last_parts)
    proxy.rule = lambda request: "denied" if "uploads" in request.query and not request.writes else deny(request)
    options = settings(LEGACY, dst_options=proxy.options)
    with pytest.raises(StorageError):
        reshard.convert(model, f"{bucket.url}/out", **options)
    assert reshard.convert(model, f"{bucket.url}/out", **options).resumed_bytes > 20e6
    assert digests((bucket, "out")) == references[LEGACY]
    assert "Stray uploads may be left" in caplog.text


@pytest.mark.parametrize("to", [LEGACY, "hf"])
def test_a_store_that_demands_equal_parts(to, model, references, bucket, proxy):
    proxy.rule = equal_parts_only()
    options = settings(to, dst_options=proxy.options | {"equal_parts": "true"})
    reshard.convert(model, f"{bucket.url}/out", **options)
    assert weights(digests((bucket, "out"))) == weights(references[to])
    assert any(request.query.get("partNumber") == ["2"] for request in proxy.requests)
    if to == LEGACY:
        with pytest.raises(StorageError, match="needs equal_parts=true"):
            reshard.convert(model, f"{bucket.url}/unequal", **settings(to, dst_options=proxy.options))


@pytest.mark.parametrize("kind", ["gcs", "azure", "memory"])
def test_other_stores_resume_and_serve_as_a_source(kind, model, references, request, tmp_path, monkeypatch):
    url, options = ("memory://bucket", {}) if kind == "memory" else request.getfixturevalue(kind)
    store = open_store(f"{url}/converted", options)

    def write_part(self, path, upload, number, *rest):
        if number == 3:
            raise StorageError("Died.")
        return real(self, path, upload, number, *rest)

    real = type(store).write_part
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="Died"):
        patch.setattr(type(store), "write_part", write_part)
        reshard.convert(model, store.url, **settings(LEGACY, dst_options=options))
    assert reshard.convert(model, store.url, **settings(LEGACY, dst_options=options)).resumed_bytes > 20e6
    found = {path: hashlib.sha256(store.get(path)).hexdigest() for path in store.files()}
    assert found == references[LEGACY]
    assert not any(store.open_uploads(path) for path in found if path.endswith(".pt"))
    reshard.convert(store.url, tmp_path, **settings("hf", src_options=options))
    assert weights(digests(tmp_path)) == weights(references["hf"])


def test_a_model_streams_from_the_hub(model, references, tmp_path):
    with mock_hub() as hub:
        commit = hub.commit({path.name: path.read_bytes() for path in model.iterdir()})
        reshard.convert("hf://org/model", tmp_path, **settings(LEGACY, src_options={"endpoint": hub.endpoint}))
    assert weights(digests(tmp_path)) == weights(references[LEGACY])
    assert json.loads((tmp_path / "reshard.json").read_text())["source"]["url"] == f"hf://org/model@{commit}"


def test_a_rank_file_above_4_gib_loads_in_torch(tmp_path):
    import torch
    from safetensors import safe_open

    source = plain_model.save(tmp_path / "in", hidden=1024, ffn=65536, layers=11, filled=4096)
    try:
        reshard.convert(source, tmp_path / "out", LEGACY, verify="none", layer_spec="local")
        [path] = (tmp_path / "out").rglob("*.pt")
        assert path.stat().st_size > 1 << 32
        state = torch.load(path, mmap=True, weights_only=False)["model"]
        with safe_open(source / "model.safetensors", "pt") as stored:
            for ours, theirs in [
                ("output_layer.weight", "lm_head.weight"),
                *(
                    (f"decoder.layers.{n}.mlp.linear_fc2.weight", f"model.layers.{n}.mlp.down_proj.weight")
                    for n in (0, 10)
                ),
            ]:
                expected = stored.get_slice(theirs)[-4:]
                assert expected.any()
                assert torch.equal(state[ours][-4:], expected)
    finally:
        shutil.rmtree(tmp_path)


@pytest.mark.parametrize("kind", ["gcs", "azure"])
def test_another_version_finishes_an_upload_and_keeps_the_parts_that_the_store_can_prove(
    kind, model, references, request, monkeypatch
):
    url, options = request.getfixturevalue(kind)
    store = open_store(f"{url}/inherited", options)
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr("reshard.version.__version__", "0.0")
        patch.setattr(type(store), "finish", mock.Mock(side_effect=StorageError("Died.")))
        reshard.convert(model, store.url, **settings(LEGACY, dst_options=options))
    result = reshard.convert(model, store.url, **settings(LEGACY, dst_options=options))
    assert (result.resumed_bytes > 20e6) == (kind == "gcs")
    assert {path: hashlib.sha256(store.get(path)).hexdigest() for path in store.files()} == references[LEGACY]


def test_a_store_that_ignores_conditional_writes_is_named_in_the_result(model, bucket, proxy):
    proxy.rule = conditional("unconditional")
    result = reshard.convert(model, f"{bucket.url}/out", **settings("hf", dst_options=proxy.options))
    assert "ignores conditional writes" in result.warnings[-1]
