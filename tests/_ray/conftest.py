import contextlib

import pytest
from support import harness

from _ray.nodes import Cluster


@pytest.fixture(scope="module", autouse=True)
def patience():
    """Each of Ray's many processes takes seconds to start on a busy machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(harness, "PATIENCE_SECONDS", 150)
        yield


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    pytest.importorskip("ray")
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"))) as two:
        two.add("large", "8G")
        two.add("small", "4G")
        yield two
        assert not any("Traceback" in node.governor_log() for node in two.nodes.values())


@pytest.fixture
def desk(cluster, machine):
    """Where the user sits."""
    return cluster.admit(machine)


@pytest.fixture
def block(cluster):
    """Has a job of the node's own take its GPU, until the test or a `with` block ends."""
    with contextlib.ExitStack() as test:

        def blocked(name):
            undo = test.enter_context(contextlib.ExitStack())
            undo.callback(cluster.nodes[name].holder(100, "--alone").end)
            return undo

        yield blocked
