import pytest

from tests.inference.test_chat import chat_model
from tests.server.running import serving


@pytest.fixture(scope="session")
def offline():
    """The served model's twin, which has not been warmed up and so takes the other engines."""
    return chat_model()


@pytest.fixture(scope="session")
def warm_model():
    model = chat_model.__wrapped__()
    model.warm_up(rows=2)
    return model


@pytest.fixture
def client(warm_model):
    with serving(warm_model) as client:
        yield client
