"""A total that lacks a part, and a handle that is used against its mode, are errors."""

import subprocess
import sys
import textwrap

import numpy
import pytest

from _executor.helpers import PATIENCE, Gate, add, block

each_library = pytest.mark.parametrize("library", ["numpy", "torch"])


@pytest.mark.parametrize("ending", ["fails", "is cancelled"])
def test_a_total_that_lacks_a_part_fails_whoever_reads_it(make, ending):
    ex, gate = make(1), Gate()
    total, written, reduced, bystander = (ex.put(block(1)) for _ in range(4))
    ex.submit(gate)
    ex.submit(add, total.reduce(), 2)
    bad = ex.submit(lambda part: (add(part, 100), 1 / 0), total.reduce())
    assert ending == "fails" or bad.cancel()
    ex.submit(add, total.reduce(), 4)
    reader = ex.submit(len, total.read)
    ex.submit(lambda target, source, _: add(target, source), written.write, total.read, bystander.read)
    ex.submit(add, reduced.reduce(), written.read)
    gate.open()
    for look in (reader.result, total.get, total.snapshot, written.get, reduced.get, total.to("cpu").get):
        with pytest.raises(RuntimeError, match=r"<lambda>\(\), which was to add a part to the total"):
            look()
    assert (total.get(partial=True) == 7).all() and (bystander.get() == 1).all()


@each_library
@pytest.mark.parametrize("mode", ["write", "reduce"])
@pytest.mark.parametrize("task", [lambda a: a + 5, lambda a: (a + 5, "done"), lambda a: {"new": a + 5}])
def test_returning_the_work_in_place_of_writing_it_is_an_error(make, library, mode, task):
    ex = make()
    handle = ex.put(pytest.importorskip(library).ones(3))
    with pytest.raises(TypeError, match=r"returned .* and wrote nothing"):
        ex.submit(task, handle.write if mode == "write" else handle.reduce()).result(PATIENCE)
    with pytest.raises(RuntimeError, match="wrote nothing"):
        handle.get()


@pytest.mark.parametrize("part", [2.5, numpy.float32(2.5), numpy.array(2.5)])
def test_returning_a_number_in_place_of_adding_it_is_an_error(make, part):
    ex = make()
    with pytest.raises(TypeError, match="returned its part of the total"):
        ex.submit(lambda _: part, ex.put(numpy.zeros(1)).reduce()).result(PATIENCE)


@each_library
@pytest.mark.parametrize("mode", ["write", "reduce"])
@pytest.mark.parametrize(
    ("task", "wanted"),
    [
        (lambda a: (add(a, 2), a * 7)[1], 3),
        (lambda a: a.__iadd__(2), 3),
        (lambda a: a + 0, 1),
        (lambda a: "nothing to do", 1),
        (lambda a: 17, 1),
    ],
)
def test_a_task_may_write_and_return_or_have_nothing_to_write(make, library, mode, task, wanted):
    ex = make()
    handle = ex.put(pytest.importorskip(library).ones(1))
    ex.submit(task, handle.write if mode == "write" else handle.reduce()).result(PATIENCE)
    assert handle.get().tolist() == [wanted]


@pytest.mark.parametrize(
    "change", [lambda a: a.mul_(2), lambda a: a[1:].zero_(), lambda a: (a.neg_(), 1 / 0)]
)
def test_a_reader_that_changes_its_tensor_fails_and_spoils_the_handle(make, change):
    ex = make()
    handle = ex.put(pytest.importorskip("torch").ones(3))
    with pytest.raises(RuntimeError, match=r"changed while <lambda>\(\) had it to read"):
        ex.submit(change, handle.read).result(PATIENCE)
    for look in (handle.get, handle.snapshot, ex.submit(len, handle.read).result):
        with pytest.raises(RuntimeError, match="which was to read the data"):
            look()


@pytest.mark.parametrize("tile_mebibytes", [2, 24])
@pytest.mark.slow
def test_on_the_cpu_the_process_grows_by_little_more_than_the_budget(tile_mebibytes):
    program = f"""
        import numpy, psutil, elbowroom
        tile = numpy.ones({tile_mebibytes} << 17)
        with elbowroom.Executor(device="cpu", memory="128M") as ex:
            before = psutil.Process().memory_info().rss
            handles = [ex.put(tile) for _ in range(384 // {tile_mebibytes})]
            def double(array):
                array *= 2
                return psutil.Process().memory_info().rss - before
            print(max(ex.map(double, [each.write for each in 2 * handles])) >> 20)
    """
    assert int(subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)])) < 128 + 40


@pytest.mark.parametrize("change", [lambda a: setattr(a, "data", a.data * 2), lambda a: a.t_()])
def test_a_change_that_the_handle_cannot_follow_is_an_error(make, change):
    ex = make()
    handle = ex.put(pytest.importorskip("torch").ones(2, 2))
    with pytest.raises(TypeError, match=r"copy_\(\)"):
        ex.submit(change, handle.write).result(PATIENCE)


@pytest.mark.parametrize("key", ["result", "written", "read"])
def test_a_change_to_the_copy_of_a_container_is_an_error(make, key):
    ex = make()
    arrays = {"read": ex.put(block()).read, "written": ex.put(block()).write}
    error = ex.submit(lambda given: given[0].update({key: block(1)}), [arrays]).exception(PATIENCE)
    assert error is None if key == "read" else "only a copy" in str(error)
