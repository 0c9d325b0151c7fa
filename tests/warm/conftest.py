import pytest

from tests.support.warm import Project


@pytest.fixture
def project(local):
    return Project(local)
