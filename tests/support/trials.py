"""Conversions that are disturbed on purpose, and the checks on what they leave. Shared by the tests and the soak."""

import hashlib
import itertools
import multiprocessing
import os
import random
import signal
import sys
import uuid
from collections import Counter
from pathlib import Path

import reshard
from reshard.errors import ReshardError
from tests.support.proxy import at_random

LAYOUTS = {"megatron-legacy": {"tp": 2}, "megatron": {"tp": 2, "pp": 2}, "hf": {"max_shard_size": "20MB"}}
# What transformers, Megatron and DCP look for. Spelt out here, so that the code under test cannot vouch for itself.
ENTRY_POINTS = ("config.json", "model.safetensors.index.json", "latest_checkpointed_iteration.txt")
DCP_ENTRY_POINTS = ("/.metadata", "/metadata.json")

_processes = multiprocessing.get_context("forkserver")  # so that imports are paid for once
_processes.set_forkserver_preload([__name__, "tests.support.warm"])


def settings(to, **changes):
    return {"to": to, **LAYOUTS[to], "memory_per_worker": "128MiB", "executor": "local", **changes}


def digests(place):
    """The SHA-256 of each file in a folder, or in a (bucket, prefix)."""
    if isinstance(place, tuple):
        return {name: hashlib.sha256(data).hexdigest() for name, data in place[0].contents(place[1]).items()}
    paths = (path for path in Path(place).rglob("*") if path.is_file())
    return {str(path.relative_to(place)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}


def is_entry_point(name):
    return name in ENTRY_POINTS or name.endswith(DCP_ENTRY_POINTS)


def misleads(found, reference):
    """Whether a loader would start on this target, though a file other than its entry points is missing or wrong."""
    wrong = [name for name in reference if found.get(name) != reference[name] and not is_entry_point(name)]
    return any(map(is_entry_point, found)) and bool(wrong)


class Driver:
    """reshard.convert in a process of its own. `die_at` kills it before that change to a name on a local disk."""

    def __init__(self, source, target, options, die_at=None):
        self._process = _processes.Process(target=_drive, args=(source, target, options, die_at))
        self._process.start()

    def signal(self, number):
        if self._process.is_alive():
            os.kill(self._process.pid, number)

    def wait(self):
        self._process.join(600)
        self.signal(signal.SIGKILL)
        assert self._process.exitcode is not None, "the driver hung"
        return self._process.exitcode


def _drive(source, target, options, die_at):
    steps = itertools.count(1)

    def audit(event, arguments):
        changes_a_name = event in ("os.rename", "os.link", "os.remove", "os.mkdir", "os.truncate")
        if changes_a_name and next(steps) == die_at:
            os.kill(os.getpid(), signal.SIGKILL)

    if die_at:
        sys.addaudithook(audit)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in a background job
    try:
        reshard.convert(source, target, **options)
    except ReshardError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    except KeyboardInterrupt:
        sys.exit(130)


def signal_after_write(proxy, step, number, source, target, options):
    """Signal the driver once the store has carried out its nth write, before it hears so. Returns its exit status."""
    writes = itertools.count(1)
    with proxy.lock:  # so that no request gets through before the hook is in place
        driver = Driver(source, target, options)
        proxy.after = lambda request: request.writes and next(writes) == step and driver.signal(number)
    try:
        return driver.wait()
    finally:
        proxy.after = lambda request: None


def trial(seed, source, references, bucket, proxy, executors=("local",), rates=(0.02, 0.1)):
    """Disturb a conversion at random, then repeat the command. Returns counts of what was done and what went wrong."""
    chance, counts = random.Random(seed), Counter()
    to, prefix = chance.choice(sorted(references)), f"out-{uuid.uuid4().hex[:8]}"
    reference, target = references[to], f"{bucket.url}/{prefix}"
    store = proxy.options | {"backoff": 0.005, "stall_timeout": 2, "attempts": 20}

    def options():
        workers = {"workers": chance.randint(1, 3), "executor": chance.choice(executors)}
        counts[f"runs on {workers['executor']}"] += 1
        return settings(to, src_options=store, dst_options=store, **workers)

    proxy.reset()
    passing = at_random(seed, chance.choice(rates))
    for _ in range(chance.randint(1, 2)):
        ending, step = chance.choice(["SIGKILL"] * 4 + ["SIGTERM", "SIGINT", "denied", "full"]), chance.randint(1, 24)
        if ending.startswith("SIG"):
            proxy.rule = passing
            status = signal_after_write(proxy, step, getattr(signal, ending), source, target, options())
        else:
            proxy.rule = _failing_from(step, ending, passing)
            status = Driver(source, target, options()).wait()
        counts[f"ended by {ending}" if status else "ended before its disturbance"] += 1
        counts["FAULT: crashed"] += status not in (0, 3, 130, 143, -signal.SIGKILL, -signal.SIGTERM)
        if any(map(is_entry_point, bucket.names(prefix))):
            counts["FAULT: loadable partial target"] += misleads(digests((bucket, prefix)), reference)
        if (uploads := bucket.open_uploads()) and chance.random() < 0.3:
            key, upload = chance.choice(uploads)
            bucket.client.abort_multipart_upload(Bucket=bucket.name, Key=key, UploadId=upload)
            counts["uploads expired"] += 1
    proxy.rule = passing
    counts["FAULT: rerun failed"] += Driver(source, target, options()).wait() != 0
    counts["FAULT: wrong bytes"] += digests((bucket, prefix)) != reference
    counts["FAULT: open upload"] += bool(bucket.open_uploads())
    counts["FAULT: loadable partial target"] += 0  # so that it is reported
    counts.update({f"injected {fault}": count for fault, count in proxy.injected.items()})
    bucket.empty(prefix)
    return counts


def _failing_from(step, fault, otherwise):
    writes = itertools.count(1)
    return lambda request: fault if request.writes and next(writes) >= step else otherwise(request)


def faults(counts):
    return [name for name, count in counts.items() if name.startswith("FAULT") and count]


def undisturbed(source, folder, **options):
    """The digests of each format's files."""
    for to in LAYOUTS:
        reshard.convert(source, f"{folder}/{to}", **settings(to, **options))
    return {to: digests(f"{folder}/{to}") for to in LAYOUTS}
