import pytest

from shardmr.loader.stream import sources


@pytest.fixture(autouse=True)
def as_if_large(request, monkeypatch):
    """Small tars are counted first. Unless a test asks for that, they are read as large ones are."""
    if "counted" not in request.fixturenames or not request.getfixturevalue("counted"):
        monkeypatch.setattr(sources, "_SCANNED_BYTES", 0)
