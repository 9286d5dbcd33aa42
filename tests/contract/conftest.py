"""Each test here runs on the simulated driver and on the real one, and asserts only what both do.

The real runs measure free memory, so they need the GPU to themselves: do not spread them over workers.
"""

import pytest
from contract.remote import GIB, Machine


@pytest.fixture(scope="module", params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def driver(request):
    return request.param


@pytest.fixture(scope="module")
def new_machine(driver, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gpus")
    return lambda: Machine({}) if driver == "real" else Machine.simulated([8 * GIB], directory)


@pytest.fixture
def machine(new_machine):
    """For processes that end with the test."""
    with new_machine() as machine:
        yield machine


@pytest.fixture(scope="module")
def gpu(new_machine):
    """A process with a context. A module's tests share it, because a real one takes a second to start."""
    with new_machine() as machine:
        yield machine.start().with_context()
