"""The real shim over the simulated driver, both built with AddressSanitizer, UBSan and warnings as errors.

The checks themselves are in C, under `scenarios/`. Those that are about how calls are intercepted run
once for each way of reaching the driver, and the rest in the CUDA runtime's way.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from elbowroom._cuda import simulator

HERE = Path(__file__).parent
EVERY_ROUTE = ["linked", "dlsym", "lookup", "lookup-per-thread"]
ROUTES = dict.fromkeys(["counting", "entries", "governed", "parking", "pools", "retrying"], EVERY_ROUTE) | {
    "processes": ["linked", "lookup"],
    "sharing": ["linked", "lookup"],
}
SCENARIOS = [
    (name, route)
    for source in sorted(HERE.glob("scenarios/*.c"))
    for name in re.findall(r"^SCENARIO\((\w+)\)", source.read_text(), re.MULTILINE)
    for route in ROUTES.get(source.stem, ["lookup"])
]
COMPILER = os.environ.get("CC", "cc").split()


def run(*command, timeout=30, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def has_sanitizers(directory):
    command = [*COMPILER, "-fsanitize=address,undefined", "-xc", "-", "-o", directory / "probe"]
    return subprocess.run(command, input=b"int main(void) { return 0; }").returncode == 0


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    build = tmp_path_factory.mktemp("sanitized")
    if not has_sanitizers(build) and not os.environ.get("CI"):
        pytest.skip("the C compiler has no sanitizer libraries (libasan, libubsan)")
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    options = [f"-DELBOWROOM_{name}=ON" for name in ("SANITIZE", "TESTS", "WERROR")]
    run(cmake, "-S", HERE.parents[1], "-B", build, *options)
    run(cmake, "--build", build, "--parallel", "4", timeout=150)
    return build


@pytest.fixture
def environment(build, tmp_path):
    """What the launcher gives a job. It names a socket in the working directory, where nobody listens."""
    for name in "libcuda.so.1", "libcuda.so":
        (tmp_path / name).symlink_to(build / "native/shim/libelbowroom-shim.so")
    (tmp_path / "libelbowroom-driver.so").symlink_to(build / "native/simulator/libcuda.so.1")
    return simulator.environment([1 << 30] * 2, tmp_path) | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])),
        "CUDA_VISIBLE_DEVICES": "0",
        "_ELBOWROOM_JOB": "41:governor.socket",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }


@pytest.mark.parametrize(("scenario", "route"), SCENARIOS)
def test_scenario(build, environment, tmp_path, scenario, route):
    if "host_copy" in scenario:  # with every page of it, as on a real GPU
        del environment["_ELBOWROOM_SPARSE_HOST_COPY"]
    done = run(build / "tests/native/scenarios", scenario, route, env=environment, cwd=tmp_path)
    assert done.stdout == ""
    assert all(re.match("elbowroom: .* ran out of GPU memory", line) for line in done.stderr.splitlines())


@pytest.fixture
def python_job(environment, tmp_path):
    if "clang" in run(*COMPILER, "--version").stdout:
        pytest.skip("loading a sanitized library into Python needs GCC's shared runtime")
    environment["LD_PRELOAD"] = run(*COMPILER, "-print-file-name=libasan.so").stdout.strip()
    environment["ASAN_OPTIONS"] = "detect_leaks=0"  # Python itself leaks
    command = [sys.executable, "-I", HERE / "python_job.py"]
    return lambda manner: run(*command, manner, env=environment, cwd=tmp_path).stdout.splitlines()


@pytest.mark.parametrize("manner", ["holding-gil", "releasing-gil"])
def test_a_python_jobs_own_cache_is_emptied_before_it_fails(python_job, manner):
    assert python_job(manner) == ["cached 0", "freed 0", "allocated 0"]


def test_the_preload_keeps_the_shim_when_a_script_puts_the_driver_first(
    python_job, build, environment, tmp_path
):
    environment["LD_LIBRARY_PATH"] = f"{build / 'native/simulator'}:{environment['LD_LIBRARY_PATH']}"
    assert python_job("releasing-gil") == ["cached 0", "allocated 2"]

    preload = tmp_path / "libelbowroom-preload.so"
    preload.symlink_to(build / "native/shim" / preload.name)
    environment["LD_PRELOAD"] += f":{preload}"
    assert python_job("releasing-gil") == ["cached 0", "freed 0", "allocated 0"]


@pytest.mark.parametrize("search", ["{wrong}:{compat}:{ours}", "{ours}:{wrong}:{compat}"])
def test_the_shim_takes_the_driver_that_a_script_has_added(python_job, build, environment, tmp_path, search):
    folders = {"ours": tmp_path, "compat": tmp_path / "compat", "wrong": tmp_path / "lib32"}
    for folder in folders.values():
        folder.mkdir(exist_ok=True)
    (tmp_path / "lib32/libcuda.so.1").write_bytes(b"\x7fELF\x01".ljust(64, b"\0"))
    shutil.copy(build / "native/simulator/libcuda.so.1", tmp_path / "compat")
    preload = tmp_path / "libelbowroom-preload.so"
    preload.symlink_to(build / "native/shim" / preload.name)
    environment["LD_PRELOAD"] += f":{preload}"
    environment["LD_LIBRARY_PATH"] = search.format(**folders)
    maps = run("cat", "/proc/self/maps", env=environment).stdout
    assert "compat/libcuda.so.1" in maps and "simulator/libcuda.so.1" not in maps
    assert python_job("releasing-gil") == ["cached 0", "freed 0", "allocated 0"]
