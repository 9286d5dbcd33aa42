"""A node's notices name jobs by the ids that the batch's user knows."""

from types import SimpleNamespace

from elbowroom._model.reasons import Code, Reason, job_title
from elbowroom._ray.node_runner import NodeRunner


def test_ids_are_changed_in_fields_and_never_in_a_label():
    runner = SimpleNamespace(_jobs={2: SimpleNamespace(assignment=SimpleNamespace(job=41))})
    why = Reason(Code.GPU_TAKEN, job=job_title(7, None, "b.py"), gpu=0)
    notice = Reason(Code.QUEUED, job=job_title(2, "after job 2 (old)", "a.py"), why=why)
    assert str(notice.map(lambda each: NodeRunner._renumbered(runner, each))) == (
        "job 41 (after job 2 (old)) is queued: the node's job 7 (b.py) has GPU 0 to itself."
    )
