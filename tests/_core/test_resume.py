import pytest

from elbowroom._core.queue.resume import Need, Redo

NOTHING, RUN, BELOW = Need.NOTHING, Need.RUN, Need.RUN_AFTER_ABOVE


@pytest.mark.parametrize(
    ("lines", "needs"),
    [
        ([(0, 2), (0, 1), (1, 3)], [NOTHING, NOTHING, NOTHING]),
        ([(0, None), (0, 1), (1, 2), (3, 3)], [RUN, NOTHING, BELOW, BELOW]),
        ([(0, 1), (1, None), (1, 2)], [NOTHING, RUN, NOTHING]),
        ([(0, 4), (0, 1), (1, 2), (1, 5), (2, 6)], [NOTHING, NOTHING, RUN, NOTHING, BELOW]),
    ],
)
def test_a_run_counts_only_if_it_followed_everything_above_its_wait(lines, needs):
    assert list(Redo().needs(lines)) == needs
    redo = Redo()
    assert [need for line in lines for need in redo.needs([line])] == needs
