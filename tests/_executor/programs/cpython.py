"""Runs CPython's tests of ThreadPoolExecutor on elbowroom.Executor. The argument is their folder."""

import concurrent.futures
import concurrent.futures.process
import importlib
import sys
import unittest

import elbowroom

# They look at private attributes, or pass arguments that only a thread pool has.
NOT_THE_INTERFACE = (
    "Initializer",
    "test_default_workers",
    "test_del_shutdown",
    "test_idle_thread_reuse",
    "test_saturation",
    "test_thread_names",
    "test_threads_terminate",
)
# These start a new interpreter, which would get the real thread pool. test_drop_in.py has their like.
IN_ANOTHER_PROCESS = ("interpreter_shutdown", "test_hang_gh83386", "test_cancel_futures_wait_false")


class OnTheCpu(elbowroom.Executor):
    _threads = ()  # some tests end by joining them

    def __init__(self, max_workers=None):
        super().__init__(max_workers, device="cpu")


def cases(suite):
    for each in suite:
        yield from cases(each) if isinstance(each, unittest.TestSuite) else [each]


concurrent.futures.ThreadPoolExecutor = OnTheCpu
importlib.import_module("test").__path__.append(sys.argv[1])
package = importlib.import_module("test.test_concurrent_futures")
modules = [package]
if hasattr(package, "__path__"):
    names = ("thread_pool", "shutdown", "wait", "as_completed")
    modules = [importlib.import_module(f"{package.__name__}.test_{name}") for name in names]
chosen = [
    case
    for module in modules
    for case in cases(unittest.defaultTestLoader.loadTestsFromModule(module))
    if "ThreadPool" in case.id()
    and not any(name in case.id() for name in NOT_THE_INTERFACE + IN_ANOTHER_PROCESS)
]
assert len(chosen) > 20 and all(case.executor_type is OnTheCpu for case in chosen)
sys.exit(not unittest.TextTestRunner().run(unittest.TestSuite(chosen)).wasSuccessful())
