import pytest

from reshard.storage import retry


@pytest.fixture(autouse=True)
def no_warning_yet(monkeypatch):
    """Warnings of retries are limited for each process."""
    monkeypatch.setattr(retry, "_warnings", retry._Warnings())
