"""What `on_pressure` accepts, and for how long it keeps it."""

import asyncio
import collections
import functools
import gc

import pytest

from elbowroom import on_pressure
from elbowroom._runtime import reclaim
from elbowroom._runtime.callbacks import registered


class Cache:
    def __init__(self):
        self.items = [1]

    def __len__(self):
        return len(self.items)

    def clear(self):
        self.items.clear()


@pytest.fixture(autouse=True)
def forget():
    yield
    registered.clear()


def test_it_returns_the_callback_and_keeps_it():
    calls = []

    @on_pressure
    def drop():
        calls.append("drop")

    on_pressure(lambda: calls.append("lambda"))
    on_pressure(functools.partial(calls.append, "partial"))
    assert on_pressure(drop) is drop
    for callback in registered:
        callback()
    assert calls == ["drop", "lambda", "partial"]


@pytest.mark.parametrize("make", [Cache, lambda: {1: 1}, lambda: collections.OrderedDict(a=1)])
def test_a_method_is_registered_once_for_each_object(make):
    caches = [make(), make()]  # equal, but not the same
    for cache in caches * 2:
        on_pressure(cache.clear)
    assert len(registered) == 2
    for callback in registered:
        callback()
    assert list(map(len, caches)) == [0, 0]


@pytest.mark.parametrize("make", [Cache, collections.OrderedDict])
def test_a_method_does_not_keep_its_object_alive(make):
    cache = make()
    on_pressure(cache.clear)
    [taken_by_another_thread] = registered
    del cache
    assert (registered, taken_by_another_thread()) == ([], None)


def test_an_lru_cache():
    cached = functools.lru_cache(str)
    cached(1)
    on_pressure(cached.cache_clear)
    registered[0]()
    assert cached.cache_info().currsize == 0


@pytest.mark.parametrize(
    ("callback", "words"),
    [(None, "no brackets"), (Cache.clear, "no arguments.*'self'"), (asyncio.sleep, "would not run its body")],
)
def test_mistakes_are_named(callback, words):
    with pytest.raises(TypeError, match=words):
        on_pressure(callback)
    assert registered == []


def test_garbage_is_collected_before_the_callbacks_and_after_them_as_the_guard_does(monkeypatch):
    steps = []
    monkeypatch.setattr(gc, "collect", lambda: steps.append("garbage"))
    monkeypatch.setattr(reclaim, "empty_caches", lambda: steps.append("caches"))
    on_pressure(lambda: steps.append("callback"))
    reclaim.reclaim(call_back=True)
    reclaim.reclaim(call_back=False)
    assert steps == ["garbage", "callback", "garbage", "caches", "garbage", "caches"]
