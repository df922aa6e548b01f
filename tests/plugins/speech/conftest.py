import pytest

from tests.support.recordings import WHISPER
from tests.support.server import running


@pytest.fixture(scope="session")
def whisper():
    with running({"models": {"whisper": {"source": WHISPER}}}) as client:
        yield client
