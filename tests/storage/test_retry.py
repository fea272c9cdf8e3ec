from types import SimpleNamespace

from reshard.storage.retry import RetryPolicy, TransientError


def test_a_burst_of_retries_gives_one_warning_a_minute(caplog, monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("reshard.storage.retry.time", clock)

    def fail_once(at):
        clock.now, faults = at, [TransientError("SlowDown")]

        def request():
            if faults:
                raise faults.pop()

        RetryPolicy(backoff=1e-9).run("write the target s3://b/x", request)

    for at in (0, 100, 200, 300):
        fail_once(at)
    assert caplog.messages == []
    for at in range(1000, 1070):
        fail_once(at)
    assert caplog.messages == [
        "Retrying after 3 failed requests in 2 s, the last to write the target s3://b/x: SlowDown.",
        "Retrying after 60 failed requests in 59 s, the last to write the target s3://b/x: SlowDown.",
    ]
    assert {(record.name, record.levelname) for record in caplog.records} == {("reshard", "WARNING")}
