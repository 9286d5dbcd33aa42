"""`reduce` with a function and an identity of the user's own."""

import numpy
import pytest

from _executor.helpers import add


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("merge", "words"),
    [
        (lambda total, part: (total + part).max(), r"shape \(2, 2\), and not \(\)"),
        (lambda total, part: (total + part)[0], r"and not \(2,\)"),
        (lambda *_: 7, r"and not \(\)"),
        (lambda total, part: total + part / 2, "float.*int64 cannot hold"),
    ],
)
def test_a_merge_is_neither_broadcast_nor_truncated(make, library, merge, words):
    ex = make()
    total = ex.put(pytest.importorskip(library).arange(4).reshape(2, 2))
    ex.submit(add, total.reduce(merge, 0), 1)
    with pytest.raises(RuntimeError, match=words):
        total.get()
    assert total.snapshot().tolist() == [[0, 1], [2, 3]]


def test_a_merge_may_return_a_number_for_one_element_or_a_wider_type_of_the_same_kind(make):
    ex = make()
    one, narrow = ex.put(numpy.ones(1)), ex.put(numpy.ones(2, "f4"))
    ex.submit(add, one.reduce(lambda total, part: int(total[0] + part[0]), 0), 2)
    ex.submit(add, narrow.reduce(lambda total, part: total.astype("f8") + part, 0), 2)
    assert (one.get().tolist(), narrow.get().tolist()) == ([3], [3, 3])


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("dtype", "value", "fits"),
    [
        ("int8", 127, True),
        ("int8", 128, False),
        ("int8", -128, True),
        ("int8", -129, False),
        ("uint8", 255, True),
        ("uint8", -1, False),
    ],
)
@pytest.mark.parametrize("is_array", [True, False])
def test_a_wider_integer_is_never_wrapped_round(make, library, dtype, value, fits, is_array):
    ex, arrays = make(), pytest.importorskip(library)
    total = ex.put(arrays.ones(1, dtype=getattr(arrays, dtype)))
    ex.submit(add, total.reduce(lambda *_: arrays.asarray([value]) if is_array else value, 0), 1)
    if fits:
        assert total.get().tolist() == [value]
    else:
        with pytest.raises(RuntimeError, match=f"returned {value}, .*{dtype} cannot hold.*snapshot"):
            total.get()
        assert total.snapshot().tolist() == [1]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_merge_may_return_a_view_of_the_total(make, library):
    ex = make()
    total = ex.put(pytest.importorskip(library).arange(4).reshape(2, 2))
    ex.submit(add, total.reduce(lambda total, _: total.T, 0), 1)
    assert total.get().tolist() == [[0, 2], [1, 3]]


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("dtype", "identity"), [("int64", 0.5), ("int64", float("inf")), ("uint8", -1), ("int8", 300)]
)
def test_an_identity_that_would_change_is_refused(make, library, dtype, identity):
    arrays = pytest.importorskip(library)
    total = make().put(arrays.ones(1, dtype=getattr(arrays, dtype)))
    with pytest.raises(ValueError, match=f"identity must be one value that .*{dtype} can hold"):
        total.reduce(arrays.add, identity)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize(("dtype", "identity"), [("int64", 1.0), ("uint8", 255), ("float32", 0.1)])
def test_a_task_begins_from_the_identity(make, library, dtype, identity):
    ex, arrays = make(), pytest.importorskip(library)
    total = ex.put(arrays.ones(1, dtype=getattr(arrays, dtype)))
    assert ex.submit(lambda part: part.item(), total.reduce(arrays.add, identity)).result() == pytest.approx(
        identity
    )
