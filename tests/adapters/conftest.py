import pytest

from support.engines import description


@pytest.fixture(scope="session")
def described(base):
    return description(base)
