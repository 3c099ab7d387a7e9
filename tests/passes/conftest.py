import pytest

from strop.builder import GraphBuilder


@pytest.fixture
def b():
    return GraphBuilder()
