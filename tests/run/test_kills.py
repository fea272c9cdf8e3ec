"""Whenever the driver dies, nothing half-written loads, and the same command finishes with the same bytes."""

import itertools
import signal
import threading

import pytest

import reshard
from reshard.run.commit import publish
from tests.support import plain_model, trials
from tests.support.trials import Driver, digests, misleads, settings

pytestmark = pytest.mark.slow


def test_killed_after_every_write_to_a_bucket(model, references, bucket, proxy):
    options, reference = settings("megatron-legacy", dst_options=proxy.options), references["megatron-legacy"]
    kept = []
    for step in itertools.count(1):
        if trials.signal_after_write(proxy, step, signal.SIGKILL, model, f"{bucket.url}/out", options) == 0:
            break
        assert not misleads(digests((bucket, "out")), reference), step
        result = reshard.convert(model, f"{bucket.url}/out", **options | {"dst_options": bucket.options})
        assert (digests((bucket, "out")), bucket.open_uploads()) == (reference, []), step
        kept.append(result.resumed_bytes)
        bucket.empty()
    assert step > 20
    assert (kept[0], kept[-1]) == (0, result.resumed_bytes + result.write_bytes)


@pytest.mark.parametrize("to", ["hf", "megatron"])
@pytest.mark.sample("hf")
def test_killed_before_every_step_of_replacing_a_folder(to, tmp_path):
    old, new = (plain_model.save(tmp_path / f"{seed}", hidden=64, ffn=512, layers=2, seed=seed) for seed in (1, 2))
    options = settings(to, overwrite=True) | ({"max_shard_size": "400KB"} if to == "hf" else {})
    target = tmp_path / "out"
    reshard.convert(new, target, **options)
    after = digests(target)
    for step in itertools.count(1):
        reshard.convert(old, target, **options)
        before = digests(target)
        if Driver(new, target, options, die_at=step).wait() == 0:
            break
        assert not (misleads(digests(target), before) and misleads(digests(target), after)), step
        reshard.convert(new, target, **options)
        assert digests(target) == after, step
    assert step > 20


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_stops_a_job_whose_requests_hang_and_keeps_its_work(number, status, model, references, bucket, proxy):
    options = settings("megatron-legacy", dst_options=proxy.options | {"stall_timeout": 3600})
    signals = iter([number])

    def hang_on_last_parts(request):
        if request.query.get("partNumber") != ["3"]:
            return None
        for once in signals:
            driver.signal(once)
        return "hang"

    proxy.rule = hang_on_last_parts
    driver = Driver(model, f"{bucket.url}/out", options)
    assert driver.wait() == status
    proxy.reset()
    result = reshard.convert(model, f"{bucket.url}/out", **options)
    assert result.write_bytes < 10_000 < result.resumed_bytes
    assert digests((bucket, "out")) == references["megatron-legacy"]


def test_a_signal_stops_a_job_whose_driver_is_waiting_for_the_store(model, bucket, proxy):
    signals = iter([signal.SIGTERM])

    def hang_on_starting_uploads(request):
        if "uploads" not in request.query:
            return None
        for once in signals:
            threading.Timer(0.2, driver.signal, [once]).start()
        return "hang"

    proxy.rule = hang_on_starting_uploads
    options = settings("megatron-legacy", dst_options=proxy.options | {"stall_timeout": 3600})
    driver = Driver(model, f"{bucket.url}/out", options)
    assert driver.wait() == 143


@pytest.mark.parametrize("seed", range(2))
def test_seeded_faults(seed, model, bucket, proxy, tmp_path):
    source = bucket.upload(model, "source")
    references = trials.undisturbed(source, tmp_path, src_options=bucket.options)
    counts = trials.trial(seed, source, references, bucket, proxy, rates=[0.15])
    assert trials.faults(counts) == []
    assert any(name.startswith("injected") for name in counts)


def test_the_judge_notices_entry_files_written_too_early(model, references, tmp_path, monkeypatch):
    def publish_without_a_shard(plan, claim, record):
        claim.target.delete(plan.target.files[0].path)
        real(plan, claim, record)

    real = publish.publish
    monkeypatch.setattr(publish, "publish", publish_without_a_shard)
    reshard.convert(model, tmp_path, **settings("hf"))
    assert misleads(digests(tmp_path), references["hf"])
