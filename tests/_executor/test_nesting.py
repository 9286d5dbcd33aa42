"""Handles inside containers, and tasks inside tasks."""

import asyncio
import functools
from collections import OrderedDict, defaultdict

import numpy
import pytest

from _executor.helpers import PATIENCE

HIDING_PLACES = {
    "after many numbers": (lambda it: [0] * 500 + [it], lambda x: x[-1]),
    "in a long dict": (lambda it: {**dict.fromkeys(range(500)), "w": it}, lambda x: x["w"]),
    "deep": (lambda it: {"m": {"layers": [({"w": [it]},)]}}, lambda x: x["m"]["layers"][0][0]["w"][0]),
    "shared": (lambda it: [[it]] * 3, lambda x: x[2][0]),
    "in a defaultdict": (lambda it: defaultdict(int, a=it), lambda x: x["a"] + x.default_factory()),
    "in an OrderedDict": (lambda it: OrderedDict(a=it, b=0), lambda x: x.popitem(last=False)[1]),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_handle_is_found_anywhere_in_containers(make, place):
    hide, find = HIDING_PLACES[place]
    executor = make()
    argument = hide(executor.put(numpy.arange(3)).read)
    assert executor.submit(lambda x: find(x).tolist(), argument).result(PATIENCE) == [0, 1, 2]


def test_a_container_that_holds_itself(make):
    executor = make()
    ring = [executor.put(numpy.arange(3)).read]
    ring += [ring] * 5
    assert executor.submit(lambda x: x[0].sum(), ring).result(PATIENCE) == 3


def test_a_handle_is_never_taken_for_an_array(make):
    executor = make()
    handle = executor.put(numpy.arange(3))
    with pytest.raises(TypeError, match="pass its read"):
        executor.submit(numpy.argmax, handle).result(PATIENCE)
    with pytest.raises(TypeError, match="only as an argument"):
        numpy.argmax(handle.read)
    with pytest.raises(TypeError, match=r"functools\.partial"):
        executor.submit(functools.partial(numpy.sum, handle.read))


def test_parents_do_not_repeat_a_child_that_has_failed_alone(make, reclaims):
    executor, calls = make(2).options(retry=True), []

    def descend(depth):
        calls.append(depth)
        if not depth:
            raise MemoryError
        return executor.submit(descend, depth - 1).result()

    with pytest.raises(MemoryError, match="even alone"):
        executor.submit(descend, 3).result(PATIENCE)
    assert calls == [3, 2, 1, 0, 0, 0]
    assert executor.options(fallback=lambda _: "spared").submit(descend, 1).result(PATIENCE) == "spared"


@pytest.mark.parametrize("mode", ["write", "reduce"])
def test_a_task_whose_descendant_wrote_is_not_run_again(make, reclaims, mode):
    executor = make()
    handle = executor.put(numpy.zeros(1))

    def child():
        executor.submit(
            numpy.ndarray.__iadd__, handle.write if mode == "write" else handle.reduce(), 1
        ).result()

    def parent():
        executor.submit(child).result()
        raise MemoryError

    error = executor.options(retry=True).submit(parent).exception(PATIENCE)
    assert "parent() is not run again" in error.__notes__[0] and handle.get().tolist() == [1]


def test_a_task_may_await_another_through_asyncio(make):
    executor = make(1)

    async def main():
        return await asyncio.get_running_loop().run_in_executor(executor, abs, -1)

    assert executor.submit(lambda: asyncio.run(main())).result(PATIENCE) == 1
