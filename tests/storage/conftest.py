import pytest

from reshard.storage import redaction, retry


@pytest.fixture(autouse=True)
def no_secret_yet(monkeypatch):
    """A process remembers the secrets of every store that it has used."""
    monkeypatch.setattr(redaction, "_remembered", set())


@pytest.fixture(autouse=True)
def no_warning_yet(monkeypatch):
    """Warnings of retries are limited for each process."""
    monkeypatch.setattr(retry, "_warnings", retry._Warnings())
