import pytest

import elbowroom
from elbowroom._executor import worker


@pytest.fixture
def make():
    """Makes executors on the CPU, and sees that each of them ends."""
    made = []

    def make(*positional, **named):
        made.append(elbowroom.Executor(*positional, device="cpu", **named))
        return made[-1]

    yield make
    for executor in made:
        executor.shutdown(wait=False, cancel_futures=True)
        executor._frontend.engine.join(20)
        assert executor._frontend.engine.is_over, executor.stats()


@pytest.fixture
def reclaims(monkeypatch):
    """Notes each reclaim in place of making it: a collection takes long under pytest."""
    noted = []
    monkeypatch.setattr(worker, "reclaim", lambda call_back: noted.append(call_back))
    return noted
