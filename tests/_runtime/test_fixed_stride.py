"""`shrink=` does not drop items from a loop that steps by the size that it asked for."""

import numpy
import pytest

from elbowroom import retry_on_oom

DATA = range(320)


def shrinking(function, fits=lambda *_: 11):
    def attempt(data, start, batch_size):
        if batch_size > fits(start):
            raise MemoryError
        return function(data, start, batch_size)

    return retry_on_oom(attempt, shrink="batch_size")


def take(data, start, batch_size):
    return data[start : start + batch_size]


@pytest.mark.parametrize("first_short", [0, 96, 288])
@pytest.mark.parametrize("starts", [range(0, 320, 32), numpy.arange(0, 320, 32)])
@pytest.mark.parametrize(
    "function", [take, lambda *given: sum(take(*given)), lambda *given: (take(*given), 0)]
)
def test_a_loop_over_offsets_is_refused(first_short, starts, function):
    batch = shrinking(function, lambda start: 11 if start >= first_short else 32)
    with pytest.raises(ValueError, match=r"items would be dropped.*batch_size=32.*Move the loop"):
        for start in starts:
            batch(DATA, start, 32)


def test_a_loop_over_batch_numbers_is_refused():
    batch = shrinking(lambda data, number, size: take(data, number * size, size))
    with pytest.raises(ValueError, match="items would be dropped"):
        for number in range(10):
            batch(DATA, number, batch_size=32)


@pytest.mark.parametrize("most", [1, 11, 32])
def test_a_loop_that_steps_by_what_it_got_loses_nothing(most):
    batch, items = shrinking(take, lambda _: most), []
    while len(items) < len(DATA):
        items += batch(DATA, len(items), 32)
    assert items == list(DATA)


def test_a_function_with_its_own_loop_may_be_called_for_each_epoch_or_chunk():
    whole = shrinking(
        lambda data, _, size: sum(sum(take(data, at, size)) for at in range(0, len(data), size))
    )
    assert [whole(DATA, epoch, 32) for epoch in range(5)] == [sum(DATA)] * 5
    assert sum(whole(take(DATA, at, 32), at, 32) for at in range(0, 320, 32)) == sum(DATA)


def test_a_result_for_each_item_is_not_taken_for_one_batch():
    each = shrinking(lambda data, *_: list(data), lambda _: 8)
    assert [each(range(8), epoch, 32) for epoch in range(3)] == [list(range(8))] * 3
