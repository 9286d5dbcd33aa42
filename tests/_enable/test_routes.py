"""The ways in which a program gets started, and what becomes of it when the machine changes under it."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from support.harness import ACTOR, ELBOWROOM, MIB, until, without_a_gpu

from elbowroom._platform import native

# Prints "shim", "driver" or "none".
WHICH = shlex.join(
    [
        sys.executable,
        "-Sc",
        'exec(\'import ctypes\\ntry: print(("driver", "shim")[hasattr(ctypes.CDLL("libcuda.so.1"),'
        ' "elbowroom_join")])\\nexcept OSError: print("none")\')',
    ]
)
STOCK_BASHRC = "case $- in *i*) ;; *) return;; esac\n"


def needs(program):
    if not shutil.which(program):
        assert not os.environ.get("CI"), f"{program} is missing"
        pytest.skip(f"needs {program}")


@pytest.fixture
def which(user):
    (path := user.machine.work / "which").write_text(f"#!/bin/sh\nexec {WHICH}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    "shell", ["bash -lc", "bash -ic", "sh -lc", "zsh -c", "zsh -lic", "fish -c", "fish -lic"]
)
def test_every_shell_gets_the_shim_once(user, which, shell):
    needs(shell.split()[0])
    user.write(".bashrc", STOCK_BASHRC)
    user.enable()
    line = f"{shell} '{which}; printenv LD_LIBRARY_PATH TF_FORCE_GPU_ALLOW_GROWTH'"
    found, search, grows = user.machine.spawn(*shlex.split(shell), line).succeeds().out.split()
    assert (found, search.split(":")[1:], grows) == ("shim", [str(user.driver)], "true")


def test_a_command_over_ssh_gets_it(user, which):
    """VS Code starts its server so. Bash reads .bashrc then, which usually returns at once."""
    user.write(".bashrc", STOCK_BASHRC)
    user.enable()
    assert user.machine.shell(f". ~/.bashrc; {which}").succeeds().out == "shim\n"


@pytest.mark.parametrize(
    ("shell", "name", "line"),
    [
        ("bash -ic", ".bashrc", "set -eu; export LD_LIBRARY_PATH=/usr/local/cuda/lib64::{}"),
        ("bash -lc", ".bash_profile", "export LD_LIBRARY_PATH=/usr/local/cuda/lib64::{}"),
        ("zsh -ic", ".zshrc", "set -eu; export LD_LIBRARY_PATH=/usr/local/cuda/lib64::{}"),
        ("fish -c", ".config/fish/config.fish", "set -gx LD_LIBRARY_PATH /usr/local/cuda/lib64::{}"),
    ],
)
def test_a_dotfile_may_replace_the_search_path(user, which, shell, name, line):
    needs(shell.split()[0])
    user.write(name, line.format(other := user.install_driver("compat")) + "\n")
    user.enable()
    out = user.machine.spawn(*shell.split(), f"{which}; printenv LD_LIBRARY_PATH").succeeds().out
    links, rest = out.removeprefix("shim\n").split(":", 1)
    assert rest == f"/usr/local/cuda/lib64::{other}\n"
    assert os.readlink(f"{links}/libelbowroom-driver.so") == f"{other}/libcuda.so.1"


# Says whether it has the shim, and the results of calls that fail in a driver that is not initialised.
USE_DRIVER = """
import ctypes, os, sys
os.environ["LD_LIBRARY_PATH"] += "".join(sys.argv[1:])
cuda, out = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
print(hasattr(cuda, "elbowroom_join"), cuda.cuInit(0), cuda.cuDeviceGetUuid_v2(out, 0))
"""
MONITOR = """
import ctypes
nvml, gpu, sizes = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_uint64 * 3)()
nvml.nvmlInit_v2(), nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(gpu))
nvml.nvmlDeviceGetMemoryInfo(gpu, sizes), print(sizes[0] >> 30)
"""
LINKED = """
int cuInit(int), cuDeviceGetUuid_v2(char *, int);
int main(void) { return cuInit(0) || cuDeviceGetUuid_v2((char[16]){0}, 0); }
"""
x86_64 = pytest.mark.skipif(
    os.uname().machine != "x86_64", reason="only there does the shim export every call"
)


@x86_64
def test_a_driver_that_is_appended_later_is_the_one_in_use(user):
    """The machine's own driver cannot start, as if it were too old for the program."""
    user.record_drivers(here=user.driver)
    user.enable()
    compat, work = user.install_driver("compat"), user.machine.work
    too_old = b"int cuInit(void) { return 803; } int cuDeviceGetUuid_v2(void) { return 3; }"
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", user.driver / "libcuda.so.1"], input=too_old, check=True
    )
    linking = ["cc", "-Wl,-z,now,--no-as-needed", compat / "libcuda.so.1", "-xc", "-", "-o", work / "linked"]
    subprocess.run(linking, input=LINKED.encode(), check=True)
    (work / "job.py").write_text(USE_DRIVER)
    user.machine.environ["LD_LIBRARY_PATH"] = None
    run = f"{sys.executable} -S job.py"
    job = user.login(f"export LD_LIBRARY_PATH+=:{compat}; {run} && ./linked && exec {user.actor} need:100 -")
    assert job.prints("took").out.startswith("True 0 0\n") and not job.err
    until(lambda: any(each["peak_bytes"] >= 100 * MIB for each in user.machine.status()["jobs"]))
    # The loader takes no notice of a change that the program itself makes.
    assert user.login(f"{run} :{compat}").succeeds().out == "True 803 3\n"


@x86_64
@without_a_gpu
def test_the_variables_may_be_taken_to_a_machine_whose_driver_only_the_loader_knows(user):
    """`--library-path` stands for that machine's ld.so.cache."""
    user.record_drivers(here=user.driver)
    user.enable()
    links = user.login("printenv LD_LIBRARY_PATH", env={"LD_LIBRARY_PATH": None}).succeeds().out.strip()
    unusual = user.driver.rename(user.root / "unusual")
    (unusual / "libnvidia-ml.so").symlink_to("libnvidia-ml.so.1")
    subprocess.run(
        ["cc", "-shared", "-xc", os.devnull, "-o", unusual / "libnvidia-ptxjitcompiler.so.1"], check=True
    )
    loader = (
        "/lib64/ld-linux-x86-64.so.2",
        "--library-path",
        f"{links}:{unusual}",
        os.path.realpath(sys.executable),
    )
    for text, said in (USE_DRIVER, "True 0 0\n"), (MONITOR, "8\n"):
        job = user.machine.spawn(*loader, "-Sc", text, env={"LD_LIBRARY_PATH": links}).succeeds()
        assert (job.out, job.err) == (said, "")
        no_driver = user.machine.spawn(sys.executable, "-Sc", text, env={"LD_LIBRARY_PATH": links}).end()
        assert "OSError" in no_driver.err


@x86_64
def test_a_32_bit_driver_that_comes_first_is_passed_over(user):
    user.record_drivers(here=user.driver)
    user.enable()
    (lib32 := user.root / "lib32").mkdir()
    (lib32 / "libcuda.so.1").write_bytes(b"\x7fELF\x01".ljust(1024, b"\0"))
    user.login(f"exec {user.actor} need:100 -", env={"LD_LIBRARY_PATH": f"{lib32}:{user.driver}"}).prints(
        "took"
    )
    user.machine.job(1, "running")


def test_a_shell_starts_no_process(user):
    user.enable()
    line = f"set -x; . {user.base}/activate.sh"
    assert "+ command" not in user.machine.spawn("sh", "-c", line).succeeds().err


def test_frameworks_grow_on_demand_unless_the_user_chose(user):
    user.enable()
    line = "echo ${XLA_PYTHON_CLIENT_PREALLOCATE-unset} $TF_FORCE_GPU_ALLOW_GROWTH"
    assert user.login(line).succeeds().out == "false true\n"
    chosen = {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5", "TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    assert user.login(line, env=chosen).succeeds().out == "unset false\n"


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_print_turns_it_on_in_one_shell(user, which, shell):
    needs(shell)
    line = f'{which}; eval "$({ELBOWROOM} enable --print)"; {which}'
    assert user.machine.spawn(shell, "-c", line).succeeds().out == "driver\nshim\n"
    assert user.login(which).succeeds().out == "driver\n"


def test_print_serves_the_simulated_gpu(user):
    user.machine.environ |= {"ELBOWROOM_SIMULATE": "4G", "LD_LIBRARY_PATH": None, "_ELBOWROOM_SIM_GPUS": None}
    user.machine.shell(f'eval "$(elbowroom enable --print)"; {user.actor} need:3000 -').prints("took")
    assert user.machine.job(1, "running")["command"].endswith("need:3000 -")


def test_two_programs_that_crash_together_both_finish(user):
    """One is started by make in a login shell, and one by a tmux server that is older than `enable`."""
    needs("tmux"), needs("make")
    machine = user.machine

    def start(run):
        steps = "need:3000 touch:{0}{1}.began await:{0}a.began await:{0}b.began sleep:0.2 need:3000"
        a, b = (f"{user.actor} {steps.format(run, each)}; echo $$? > {run}{each}.status" for each in "ab")
        (machine.work / "Makefile").write_text(f"all:\n\t{a}\n")
        user.login("make")
        machine.spawn("tmux", "new-window", "-d", "-c", str(machine.work), b.replace("$$", "$")).succeeds()
        paths = [machine.work / f"{run}{each}.status" for each in "ab"]
        until(lambda: all(path.exists() and path.read_text() for path in paths), machine.peek)
        return sorted(int(path.read_text()) for path in paths)

    def tmux_environment():
        return sorted(machine.spawn("tmux", "show-environment", "-g").succeeds().out.splitlines())

    machine.spawn("tmux", "new-session", "-d", "sleep 1000").succeeds()
    before = tmux_environment()
    assert start(1) != [0, 0]
    assert "updated the tmux server" in user.enable().err
    assert start(2) == [0, 0]
    assert "updated the tmux server" in user.disable().err and tmux_environment() == before


def test_systemd_sets_it_at_login_only_on_a_machine_whose_driver_is_known(user, which):
    needs("systemd-analyze")
    user.record_drivers(here=user.driver)
    user.enable()
    unit = user.home / ".config/systemd/user/elbowroom-enable.service"
    verify = ("systemd-analyze", "--user", "--man=no", "verify", str(unit))
    assert not user.machine.spawn(*verify, env={"XDG_RUNTIME_DIR": str(user.root)}).succeeds().err
    assert f"Wants={unit.name}\n" in (unit.parent / "basic.target.d/90-elbowroom.conf").read_text()

    fake = user.write("bin/systemctl", f'#!/bin/sh\n{which}; shift 2; printenv "$@"; true\n')
    fake.chmod(0o755)
    command = shlex.split(unit.read_text().partition("ExecStart=-")[2].replace("$$", "$"))
    manager = {"PATH": f"{fake.parent}:{os.defpath}", "LD_LIBRARY_PATH": None}
    found, search, *rest = user.machine.spawn(*command, env=manager).succeeds().out.split()
    assert (found, rest[:2]) == ("shim", ["false", "true"]) and search.startswith(str(user.base))
    shutil.rmtree(user.driver)
    assert str(user.driver) not in user.machine.spawn(*command, env=manager).succeeds().out
    user.disable()
    assert not (user.home / ".config").exists()


@pytest.mark.parametrize("session", [["{}/which --argument"], []])
def test_an_x_session_under_ssh_agent_gets_it(user, which, session):
    needs("/etc/X11/Xsession"), needs("ssh-agent")
    user.record_drivers(here=user.driver)
    user.enable()
    (user.home / ".xsession").symlink_to(which)
    user.machine.spawn("/etc/X11/Xsession", *(each.format(user.machine.work) for each in session)).succeeds()
    assert (user.home / ".xsession-errors").read_text().endswith("\nshim\n")
    (user.base / "session.sh").unlink()
    user.machine.spawn("/etc/X11/Xsession", *(each.format(user.machine.work) for each in session)).succeeds()
    assert (user.home / ".xsession-errors").read_text().endswith(("\ndriver\n", "\nnone\n"))


def test_a_running_user_manager_is_told(user):
    user.record_drivers(here=user.driver)
    fake = user.write("bin/systemctl", '#!/bin/sh\necho "$@" >> ~/calls; echo HOME=$HOME\n')
    fake.chmod(0o755)
    user.enable(env={"PATH": f"{fake.parent}:{os.defpath}", "XDG_RUNTIME_DIR": str(user.root)})
    assert f"--user set-environment LD_LIBRARY_PATH={user.base}/" in (user.home / "calls").read_text()


def test_jobs_work_inside_an_enabled_shell(user):
    user.enable()
    (user.machine.work / "jobs.txt").write_text(f"{user.actor} need:100\n")
    inner = shlex.quote(f"{user.actor} need:200; echo $LD_LIBRARY_PATH")
    line = f"{ELBOWROOM} run -- bash -lc {inner} && {ELBOWROOM} batch jobs.txt"
    assert str(user.base) not in user.login(line).succeeds().out
    jobs = user.machine.status()["jobs"]
    assert [(job["state"], job["peak_bytes"] >> 20) for job in jobs] == [("finished", 216), ("finished", 116)]
    with open(f"/proc/{user.machine.peek()['governor_pid']}/maps") as maps:
        assert str(user.base) not in maps.read()


@pytest.mark.parametrize("damage", ["folder", "shim", "empty shim"])
def test_with_its_files_gone_programs_get_the_driver(user, which, damage):
    user.enable()
    open_shell = user.login(f"{which}; read; {which}").prints("shim")
    if damage == "empty shim":
        (user.base / native.SHIM).write_bytes(b"")
    else:
        shutil.rmtree(user.base) if damage == "folder" else (user.base / native.SHIM).unlink()
        assert open_shell.tell("").succeeds().out == "shim\ndriver\n" and not open_shell.err
    login = user.login(which).succeeds()
    assert (login.out, login.err) == ("driver\n", "")


def test_with_the_package_gone_programs_run_and_the_next_installation_takes_over(user):
    user.enable()
    starter, python = user.base / "start-governor.sh", user.base / "python"
    starter.write_text(starter.read_text().replace(sys.executable, "/gone/python"))
    python.unlink(), python.symlink_to("/gone/python")
    job = user.login(f"{user.actor} need:6000 take:6000 free need:7000").succeeds()
    assert "refused 6000" in job.out and not user.machine.governors()
    assert job.err.count("Elbowroom has gone from /gone/python") == 1 and f"rm -r {user.base}\n" in job.err
    user.machine.status()
    assert "/gone/" not in starter.read_text() and python.exists()


def test_an_upgrade_reaches_the_copy_when_a_governor_starts(user):
    user.enable()
    original = (copy := user.base / native.SHIM).read_bytes()
    copy.write_bytes(original + b"of another build")
    user.login(f"{user.actor} open -")
    user.machine.job(1, "running")
    assert copy.read_bytes() == original


def test_another_machine_with_the_same_home(user, which):
    other = user.install_driver("elsewhere")
    user.record_drivers(here=user.driver, node=other)
    user.enable()
    user.machine.environ["LD_LIBRARY_PATH"] = None
    carried = user.login(f"for i in 1 2 3; do {which}; read; done; true").prints("shim")
    shutil.rmtree(user.driver)  # its driver is in another place
    carried.tell("").prints("shim\nshim\n")
    assert user.login(f"{user.actor} need:1; printenv LD_LIBRARY_PATH").succeeds().out.count(str(other)) == 1
    shutil.rmtree(other)  # it has none
    before = user.machine.spawn(which).succeeds().out
    assert carried.tell("").succeeds().out.endswith("shim\nshim\n" + before.replace("driver", "shim"))
    login = user.login(which).succeeds()
    assert (login.out, login.err) == (before.replace("driver", "shim"), "")


def test_a_cleaned_tmp_costs_nothing(user):
    user.enable()
    first = user.login(f"{user.actor} need:6000 -").prints("took")
    user.machine.job(1, "running")
    shutil.rmtree(user.machine.places.runtime)
    until(lambda: not user.machine.governors())
    second = user.machine.spawn("bash", "-lc", shlex.join([*ACTOR, "need:4000"])).says("is waiting")
    first.succeeds()
    second.succeeds()
