"""Each way of installing gives working native parts, and the package shows only what it means to."""

import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import elbowroom
from elbowroom._cuda import simulator

ROOT = Path(__file__).parents[1]
PUBLIC_NAMES = ["Executor", "available", "explain", "guard", "on_pressure", "retry_on_oom"]

# The driver fails the first allocation, so only a working shim gets it through.
USE_NATIVE_PARTS = """
import ctypes
from elbowroom._platform import native

driver, result = ctypes.CDLL("libcuda.so.1"), ctypes.byref(ctypes.c_void_p())
print(native.directory())
print(driver.cuInit(0), driver.cuCtxCreate_v2(result, 0, 0), driver.cuMemAlloc_v2(result, ctypes.c_size_t(8)))
print(ctypes.CDLL(str(native.directory() / "simulator/libnvidia-ml.so.1")).nvmlInit_v2())
"""


def run(*command, variables=None):
    environment = os.environ | (variables or {})
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments, **variables):
    variables |= {"CXX": "false", "CUDACXX": "false"}  # a C compiler has to be enough
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-cache-dir"]
    run(sys.executable, "-m", "pip", *arguments, *offline, variables=variables)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built with warnings as errors: some of them show only when the compiler optimises."""
    folder = tmp_path_factory.mktemp("wheel")
    pip("wheel", ROOT, "--wheel-dir", folder, SKBUILD_CMAKE_DEFINE="ELBOWROOM_WERROR=ON")
    [wheel] = folder.glob("*.whl")
    return wheel


@pytest.fixture
def checkout():
    return ROOT


@pytest.fixture
def git_url(tmp_path):
    """A repository of the working tree as it stands, less what git ignores."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    repository = tmp_path / "repository.git"
    clean = ["env", "-i", f"PATH={os.environ['PATH']}"]  # of the user's git settings, and of a hook's GIT_DIR
    run(*clean, "git", "init", "--bare", repository)
    git = [*clean, "git", "-C", ROOT, "--git-dir", repository, "--work-tree", ROOT]
    run(*git, "add", "src", "native", "CMakeLists.txt", "pyproject.toml", "README.md", "LICENSE")
    run(*git, "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "commit", "-m", "All")
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", ["checkout", "wheel", "git_url"])
@pytest.mark.slow
def test_an_install_has_working_native_parts(request, tmp_path, source):
    site = tmp_path / "site"
    pip("install", request.getfixturevalue(source), "--target", site)
    native = site / "elbowroom/_native"
    (tmp_path / "libcuda.so.1").symlink_to(native / "libelbowroom-shim.so")
    (tmp_path / "libelbowroom-driver.so").symlink_to(native / "simulator/libcuda.so.1")
    variables = simulator.environment([1 << 30], tmp_path) | {
        "CUDA_VISIBLE_DEVICES": "0",
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])),
        "LD_PRELOAD": str(native / "libelbowroom-preload.so"),
        "PYTHONPATH": os.pathsep.join([str(site), sysconfig.get_path("purelib")]),
        "_ELBOWROOM_JOB": "",
        "_ELBOWROOM_SIM_FAIL": "cuMemAlloc:1",
    }
    # -S keeps an editable install of this checkout from answering the import.
    output = run(sys.executable, "-S", "-c", USE_NATIVE_PARTS, variables=variables)
    assert output.splitlines() == [str(native), "0 0 0", "0"]
    assert (site / "bin/elbowroom").is_file()
    assert os.access(site / "elbowroom/_config/without_slurm/srun", os.X_OK)


def test_the_wheel_has_the_script_that_enable_installs(wheel):
    assert "elbowroom/_enable/activate.sh" in zipfile.ZipFile(wheel).namelist()


def test_the_wheel_adds_to_hydras_namespace_without_owning_it(wheel):
    names = [name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("hydra_plugins/")]
    assert names == ["hydra_plugins/elbowroom_launcher.py"]


def test_one_wheel_serves_every_python(wheel):
    assert "-py3-none-linux_" in wheel.name


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_auditwheel_finds_that_the_wheel_suits_an_old_glibc(wheel):
    verdict = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert re.search(r'consistent with the following platform tag: "manylinux_2_17_', verdict), verdict


def test_the_public_names():
    assert sorted(elbowroom.__all__) == PUBLIC_NAMES
    assert all(callable(getattr(elbowroom, name)) for name in PUBLIC_NAMES)
    loaded = {name for name in vars(elbowroom) if not name.startswith("_")}
    assert loaded <= {"ray"}  # each is loaded on demand; another test may have imported that module


def test_importing_loads_no_driver():
    search_path = filter(None, [str(simulator.libraries()), os.environ.get("LD_LIBRARY_PATH")])
    program = "import elbowroom; print(open('/proc/self/maps').read())"
    maps = run(sys.executable, "-c", program, variables={"LD_LIBRARY_PATH": os.pathsep.join(search_path)})
    assert "[stack]" in maps
    assert not re.search(r"libcuda\.so|libnvidia-ml\.so|libelbowroom", maps)
