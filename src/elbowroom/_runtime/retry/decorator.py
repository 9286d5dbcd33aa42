"""The decorator for code that does not fit: reclaim and retry, then shrink, then fall back."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, overload

from elbowroom._cuda import driver
from elbowroom._runtime import frameworks, tracebacks
from elbowroom._runtime.arguments import Arguments, SizeParameter, name_of
from elbowroom._runtime.oom import ErrorKind, classify, lacks_memory
from elbowroom._runtime.reclaim import reclaim, say
from elbowroom._runtime.retry import strides
from elbowroom._runtime.retry.attempts import Attempts, Step
from elbowroom._runtime.retry.changes import Snapshot
from elbowroom._runtime.retry.size_search import Search

_Callable = Callable[..., Any]
_Function = TypeVar("_Function", bound=_Callable)


@overload
def retry_on_oom(
    function: _Function, /, *, shrink: str | None = None, fallback: _Callable | None = None
) -> _Function: ...


@overload
def retry_on_oom(
    *, shrink: str | None = None, fallback: _Callable | None = None
) -> Callable[[_Function], _Function]: ...


def retry_on_oom(function: Any = None, /, *, shrink: str | None = None, fallback: Any = None) -> Any:
    """Call the function again when it runs out of memory, unless the failed attempt changed an argument.

    First, memory is reclaimed and the call repeated. Then the integer argument that `shrink` names is
    halved until the call works; later calls start from there, and close in on the largest size that does.
    Last, `fallback` is called with the original arguments. With no fallback the error is raised, holding
    no tensors. A call that succeeds is never repeated, and other errors pass through.
    """
    if shrink is not None and not (isinstance(shrink, str) and shrink.isidentifier()):
        raise TypeError(f'shrink must be the name of a parameter, such as "batch_size", not {shrink!r}')
    if fallback is not None and not callable(fallback):
        raise TypeError(f"fallback must be a function to call instead, not {type(fallback).__name__}")
    if function is None:
        return functools.partial(retry_on_oom, shrink=shrink, fallback=fallback)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(retry_on_oom(function.__func__, shrink=shrink, fallback=fallback))
    _check(function, fallback)
    wrap = _wrap_async if _is(inspect.iscoroutinefunction, function) else _wrap
    wrapper = wrap(function, fallback, _FunctionState(function, shrink))
    # The attributes of a callable object, such as a model, are its state: a copy would go stale.
    copied = functools.WRAPPER_UPDATES if inspect.isroutine(function) else ()
    return functools.update_wrapper(wrapper, function, updated=copied)


def _is(test: Callable[[object], bool], function: object) -> bool:
    return test(function) or test(type(function).__call__)


def _check(function: object, fallback: object) -> None:
    if not callable(function):
        hint = f"; write retry_on_oom(shrink={function!r})" if isinstance(function, str) else ""
        raise TypeError(f"retry_on_oom decorates a function, not {type(function).__name__}{hint}")
    name = name_of(function)
    if _is(inspect.isgeneratorfunction, function) or _is(inspect.isasyncgenfunction, function):
        raise TypeError(
            f"{name}() is a generator, and a retry would yield its items twice;"
            " put retry_on_oom on the function that computes one item"
        )
    if (
        fallback
        and _is(inspect.iscoroutinefunction, fallback)
        and not _is(inspect.iscoroutinefunction, function)
    ):
        raise TypeError(f"the fallback is async and {name}() is not, so nothing would await it")


class _FunctionState:
    """What is remembered of one decorated function.

    It has no lock, so that it survives a fork and can be pickled. `search` is replaced whole, and a
    lesson that is lost to another thread's is learned again.
    """

    def __init__(self, function: _Callable, shrink: str | None) -> None:
        self.name = name_of(function)
        self.parameter = SizeParameter(function, shrink) if shrink else None
        self.search = Search()
        self.last_loop_step: strides.LoopStep | None = None
        self._said: dict[str, object] = {}

    def say_once(self, text: str) -> None:
        if self._said.setdefault(text, mine := object()) is mine:
            say(f"{self.name}() {text}")


class _Call:
    """One call's attempts. On leaving its block it holds nothing, though a traceback may hold it."""

    def __init__(self, state: _FunctionState, arguments: Arguments) -> None:
        self._state, self.given = state, arguments
        self._attempts = Attempts(state.search, state.parameter.read(arguments) if state.parameter else 1)
        self._outside = sys.exc_info()[1]
        self._error: Exception | None = None
        self._step = Step.RETRY
        self._snapshot: Snapshot | None = None
        self._loop_step = strides.loop_step(arguments, self._attempts.wanted) if state.parameter else None
        self._has_fixed_stride = False

    def __enter__(self) -> _Call:
        if self._loop_step:
            last, self._state.last_loop_step = self._state.last_loop_step, self._loop_step
            self._has_fixed_stride = strides.has_fixed_stride(last, self._loop_step)
            if last and last.was_shrunk and self._has_fixed_stride:
                self._refuse_to_drop_items(f"the last call ran with {last.ran_with}")
        if self._attempts.is_stepping_up:  # blocks cached for a smaller size could fail one that fits
            reclaim(call_back=False)
        return self

    def __exit__(self, *_: object) -> None:
        self.given, self._outside, self._error = Arguments((), {}), None, None
        self._snapshot = None

    def invoke(self, function: _Callable) -> Any:
        parameter, attempts, arguments = self._state.parameter, self._attempts, self.given
        if parameter and attempts.size < attempts.wanted:
            if self._has_fixed_stride:
                self._refuse_to_drop_items(f"this call would run with {attempts.size}")
            arguments = parameter.replace(arguments, attempts.size)
        if not frameworks.is_capturing():  # or its kernels would be recorded into the graph
            self._snapshot = Snapshot(function, arguments)
        return function(*arguments.positional, **arguments.named)

    def _refuse_to_drop_items(self, shortfall: str) -> None:
        assert self._state.parameter
        name, wanted = self._state.parameter.name, self._attempts.wanted
        raise ValueError(
            f"items would be dropped: the caller of {self._state.name}() steps through its data by"
            f" {name}={wanted}, but for lack of memory {shortfall}."
            " Move the loop over the batches inside the decorated function. If the integer argument that"
            " changed is no position in the data, pass it as a float, or through a closure."
        ) from self._error

    def succeed(self, result: object) -> None:
        state, attempts = self._state, self._attempts
        if self._loop_step:
            state.last_loop_step = self._loop_step._replace(
                ran_with=attempts.size, returned_length=strides.length_of(result)
            )
        state.search = state.search.after(attempts.wanted, attempts.size, attempts.failed_size)
        if not attempts.has_reclaimed:
            return
        if state.parameter and attempts.failed_size:
            name = state.parameter.name
            state.say_once(
                f"ran out of memory, and worked with {name}={attempts.size}, not {attempts.wanted}."
            )
        else:
            state.say_once("ran out of memory, and worked after memory was reclaimed.")

    def handle(self, error: Exception) -> bool:
        """Note a failure and choose the next step. Returns False if the error must pass through as it is."""
        kind = classify(error, self._outside)
        if kind in (ErrorKind.OTHER, ErrorKind.FATAL):
            return False
        # Read while the traceback still holds the memory. A library hides a dead context in its own codes.
        cuda = driver.loaded()
        health = cuda.health() if cuda else driver.Health()
        # A second attempt would be recorded into the graph after the first, and reclaiming would ruin it.
        if health.is_destroyed or (health.total_bytes and frameworks.is_capturing()):
            return False
        self._step = self._attempts.fail(lacks_memory=lacks_memory(kind, health))
        if self._step is Step.PASS_ON:
            return False
        tracebacks.release(error, self._outside)
        self._error = error
        return True

    def recover(self, *, has_fallback: bool) -> bool:
        """Reclaim, and return whether to try again. Call it outside `except`, which holds frames in 3.10."""
        assert self._error is not None
        snapshot, self._snapshot = self._snapshot, None
        runs_again = has_fallback or self._step is not Step.GIVE_UP
        if snapshot and runs_again and (change := snapshot.roll_back()):
            del snapshot  # this frame will be in the traceback
            raise change.error(self._state.name, self._error)
        reclaim(call_back=self._step is Step.RETRY)
        return self._step is not Step.GIVE_UP

    def fall_back(self, fallback: _Callable) -> Any:
        self._state.say_once(f"ran out of memory{self._extent()}, so {name_of(fallback)}() runs instead.")
        return fallback(*self.given.positional, **self.given.named)

    def last_error(self) -> Exception:
        assert self._error is not None
        text = f"{self._state.name}() ran out of memory again after reclaiming{self._extent()}."
        tracebacks.add_note(self._error, text)
        return self._error

    def _extent(self) -> str:
        return f", even with {parameter.name}=1" if (parameter := self._state.parameter) else ""


def _wrap(function: _Callable, fallback: _Callable | None, state: _FunctionState) -> _Callable:
    def retrying(*positional: Any, **named: Any) -> Any:
        with _Call(state, Arguments(positional, named)) as call:
            del positional, named  # this frame will be in the traceback
            while True:
                try:
                    result = call.invoke(function)
                except Exception as error:
                    if not call.handle(error):
                        raise
                else:
                    call.succeed(result)
                    return result
                if not call.recover(has_fallback=fallback is not None):
                    break
            if fallback is None:
                raise call.last_error()
            return call.fall_back(fallback)

    return retrying


def _wrap_async(function: _Callable, fallback: _Callable | None, state: _FunctionState) -> _Callable:
    async def retrying(*positional: Any, **named: Any) -> Any:
        with _Call(state, Arguments(positional, named)) as call:
            del positional, named  # this frame will be in the traceback
            while True:
                try:
                    result = await call.invoke(function)
                except Exception as error:
                    if not call.handle(error):
                        raise
                else:
                    call.succeed(result)
                    return result
                if not call.recover(has_fallback=fallback is not None):
                    break
            if fallback is None:
                raise call.last_error()
            result = call.fall_back(fallback)
            return await result if inspect.isawaitable(result) else result

    return retrying
