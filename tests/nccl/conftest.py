import pytest

from tests.nccl import machines


@pytest.fixture
def backend_python(request, backend):
    return request.getfixturevalue({"nccl2": "newest_python", "legacy": "legacy_python"}[backend])


@pytest.fixture
def machine(backend_python, backend):
    made = machines.simulated(backend_python)
    assert made.backend == backend
    return made
