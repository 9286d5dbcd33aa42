"""Writes `state-0.1.0`, by running jobs under that release on the simulated GPU.

Usage: `PYTHONPATH=tests python tests/released/record.py ELBOWROOM`, with the command of an installed 0.1.0.
Two things are staged by editing its files: an earlier boot's id, and the kernel's count of OOM kills.
"""

import contextlib
import getpass
import json
import os
import signal
import sqlite3
import sys
import tempfile
from pathlib import Path

import psutil
from released import state_folder
from released.state_folder import FAMILY, FIXTURE, LARGE, RESUMED, SMALL
from support.harness import AT_ONCE, Machine, until

EARLIER_BOOT = "00000000-0000-4000-8000-000000000000"
GPU = """\
import ctypes, os, signal, sys, time
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)
def take(mib): return cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(mib << 20))
def need(mib):
    if take(mib): raise RuntimeError('CUDA error: out of memory')
def manage(): cuda.cuMemAllocManaged(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(8), 1)
def hold():
    print("holding", flush=True)
    open(sys.argv[0] + ".held", "w").close()
    while not os.path.exists(sys.argv[0] + ".go"): time.sleep(0.02)
"""
SYNC = "if cuda.cuCtxSynchronize(): raise RuntimeError('it went wrong')"
FRAGMENTED = (
    "CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 8.00 GiB total capacity;"
    " 1.00 GiB already allocated; 204.00 MiB free; 7.00 GiB reserved in total by PyTorch)"
)
ALONE = {  # each job's code, and the simulated driver's failure rules
    "exit-3": ("print('naïve ✓'); sys.exit(3)", ""),
    "exception": ("raise ValueError('no')", ""),
    "illegal-access": (SYNC, "cuCtxSynchronize:1+:700"),
    "device-assert": (SYNC, "cuCtxSynchronize:1+:710"),
    "hardware": (SYNC, "cuCtxSynchronize:1+:214"),
    "too-much": ("need(5000); need(5000)", ""),
    "over-the-card": ("need(9000)", ""),
    "library": ("need(8170); take(32); raise RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED')", ""),
    "fragmented": (f"need(7900); take(1024); raise RuntimeError({FRAGMENTED!r})", ""),
    "segfault": ("ctypes.string_at(8)", ""),
    "sigkill": ("os.kill(os.getpid(), 9)", ""),
    "oom-killer": ("os.kill(os.getpid(), 9)", ""),
}
INHERITED = 'echo "$GREETING $(umask) $(ulimit -n) $PWD"'


class Released(Machine):
    def elbowroom(self, *arguments, **options):
        return self.spawn(sys.argv[1], *map(str, arguments), **options)

    def peek(self):
        return self.status()

    def script(self, name, code, failing=""):
        rules = f"import os; os.environ['_ELBOWROOM_SIM_FAIL'] = {failing!r}"
        (self.work / f"{name}.py").write_text(f"{rules}\nfrom gpu import *\n{code}\n")
        return "--label", name, "--", "python", f"{name}.py"

    def start(self, name, code, *flags, failing=""):
        """Detach a job, and return its id once it has ended or called `hold`."""
        number = self.detach(*AT_ONCE, *flags, *self.script(name, code, failing))
        self.has(f"{name}.py.held") if "hold()" in code else self.wait(number)
        return number

    def release(self, name, number):
        self.touch(f"{name}.py.go")
        self.wait(number)

    def process(self, name):
        return next(each for each in self.processes() if each.cmdline() == ["python", f"{name}.py"])

    def power_off(self):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in (found := self.processes()):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
        until(lambda: not self.processes(), found.__repr__)

    def backdate(self, number):
        """Make a running job one of an earlier boot."""
        boot = state_folder.placeholders(self)["@BOOT@"]
        with contextlib.closing(sqlite3.connect(self.places.store)) as database, database:
            change = "UPDATE jobs SET holder = replace(holder, ?, ?) WHERE id = ?"
            database.execute(change, (boot, EARLIER_BOOT, number))
        timeline = Path(self.places.flight(number), "timeline.v1")
        timeline.write_text(timeline.read_text().replace(boot, EARLIER_BOOT))


def fail_alone(machine):
    numbers = {name: machine.start(name, code, failing=rules) for name, (code, rules) in ALONE.items()}
    ending = Path(machine.places.flight(numbers["oom-killer"]), "ending.v1")
    kills = {"group_oom_kills": 1, "machine_oom_kills": 1, "oom_kills_total": 1}
    ending.write_text(json.dumps(json.loads(ending.read_text()) | kills))
    machine.wait(machine.detach("--label", "after", "--after", numbers["exit-3"], "true"))
    machine.wait(machine.detach_batch(["[label=not-found] ./missing"]))


def fail_beside_others(machine):
    holder = machine.start("holder", "need(5000); hold()")
    machine.start("max-wait-blocked", "need(5000)", "--max-wait", "0.5s")
    machine.start("refused-with-room", "need(10); need(100)", failing="cuMemAlloc:2+")
    machine.run("--label", "max-wait-queued", "--vram", "6G", "--max-wait", "0.5s", "true").end()
    machine.elbowroom("cancel", machine.detach("--label", "cancel-queued", "--vram", "6G", "true")).end()
    (machine.work / "vllm").symlink_to("/bin/false")
    machine.run("--label", "sizes-itself", "./vllm").end()
    machine.release("holder", holder)

    service = machine.start("service", "need(5000); hold()", "--service")
    machine.start("beside-service", "need(5000)")
    machine.run("--label", "cannot-start", "--vram", "6G", "true").end()
    machine.elbowroom("cancel", service).end()

    names = ("deadlock-older", "deadlock-younger")
    numbers = [machine.start(name, "manage(); need(3000); hold(); need(3000)") for name in names]
    machine.touch(*(f"{name}.py.go" for name in names))
    machine.wait(*numbers)

    number = machine.start(
        "stranded", "need(100); hold(); need(100)", failing="cuCheckpointProcessRestore:1+"
    )
    machine.elbowroom("park", number).succeeds()
    machine.elbowroom("unpark", number).end()
    machine.release("stranded", number)

    code = "signal.signal(signal.SIGINT, lambda *_: None); need(5000); hold(); need(100)"
    number = machine.start("interrupted", code, "--idle-after", "0.5s")
    holder = machine.start("usurper", "manage(); need(5000); hold()")
    machine.touch("interrupted.py.go")
    machine.job(number, because="waiting")
    machine.process("interrupted").send_signal(signal.SIGINT)
    machine.wait(number)
    machine.release("usurper", holder)


def end_from_outside(machine):
    machine.wait(machine.start("timeout", "hold()", "--timeout", "2s"))
    number = machine.start("lost-keeper", "hold()")
    machine.process("lost-keeper").parent().kill()
    machine.wait(number)
    for name, number in (("ctrl-c", signal.SIGINT), ("run-killed", signal.SIGKILL)):
        command = machine.run(*AT_ONCE, *machine.script(name, "hold()")).prints("holding")
        os.killpg(command.pid, number)
        machine.elbowroom("wait").end()
    for name, number in (("batch-sigterm", signal.SIGTERM), ("batch-killed", signal.SIGKILL)):
        machine.script(name, "hold()")
        lines = [f"[label={name}] python {name}.py", f"[label={name}-queued] true"]
        command = machine.batch(lines, "--jobs", "1")
        machine.has(f"{name}.py.held")
        command.process.send_signal(number)
        command.end()
        machine.touch(f"{name}.py.go")
        machine.elbowroom("wait").end()
    machine.start("shutdown", "hold()")
    machine.elbowroom("shutdown", "--force").succeeds()
    number = machine.start("restart", "need(100); hold()")
    machine.power_off()
    machine.backdate(number)
    machine.wait(number)


def succeed(machine):
    for command in state_folder.learned_commands(""):
        sizes = [LARGE] if command == FAMILY else [LARGE, *SMALL]
        machine.batch([f"{command} {size}" for size in sizes], "--jobs", "1").succeeds()
    machine.batch(RESUMED, "--jobs", "1").end()


def leave_unfinished(machine):
    """Leave queued jobs, a running one of an earlier boot, and an outcome that is only in its exit file."""
    running = machine.start("restart-unrecorded", "need(3000); hold()")
    exiting = machine.start("exit-unrecorded", "need(3000); hold(); raise ValueError('late')")
    large = ("--vram", "7G")
    line = f"umask 027; ulimit -n 333; GREETING=hello {sys.argv[1]} run --detach --vram 7G --label inherits"
    first = int(machine.shell(f"{line} -- bash -c '{INHERITED}'").succeeds().out)
    machine.detach("--label", "follows", "--after", first, "echo", "two words")
    machine.detach("--label", "follows-failure", "--after", exiting, "true")
    machine.detach(*large, "--label", "queued-timeout", "--timeout", "0.2s", "sleep", "60")
    machine.detach(*large, "--label", "queued-debug", "--debug", "printenv", "CUDA_LAUNCH_BLOCKING")
    lines = ["echo low >> order &", "[priority=5] echo high >> order &", "wait", "[priority=9] cat order"]
    machine.detach_batch(lines, *large, "--jobs", "1")
    os.kill(machine.status()["governor_pid"], signal.SIGSTOP)
    machine.touch("exit-unrecorded.py.go")
    until(Path(machine.places.exit_file(exiting)).exists)
    machine.power_off()
    machine.backdate(running)


def stored_text(path):
    if path.parent.name != "tickets":
        return path.read_bytes().decode()
    ticket = json.loads(path.read_text())
    limits = {"CORE": [0, 0], "NOFILE": [333, 333], "STACK": [8 << 20, -1]}
    limits = {name: limits.get(name, [-1, -1]) for name in ticket["limits"]}
    return json.dumps(ticket | {"nice": 0, "cores": [0, 1], "limits": limits})


def answer(machine, job):
    explained = machine.elbowroom("explain", "--json", "--job", job["id"])
    log = machine.elbowroom("logs", job["id"])
    return {
        "status": job,
        "explain": None if explained.end().status else json.loads(explained.out),
        "logs": None if log.end().status else log.out,
    }


def save(machine, name, text):
    names = {value: name for name, value in state_folder.placeholders(machine).items()}
    names |= {sys.argv[1]: "@BIN@/elbowroom", sys.base_prefix: "/usr", f'"{getpass.getuser()}"': '"user"'}
    for value, placeholder in names.items():
        text = text.replace(value, placeholder)
    (FIXTURE / name).write_text(f"{text}\n")


def record(machine):
    state_folder.write_programs(machine)
    (machine.work / "gpu.py").write_text(GPU)
    for stage in (fail_alone, fail_beside_others, end_from_outside, succeed, leave_unfinished):
        print(stage.__name__, flush=True)
        stage(machine)
    with contextlib.closing(sqlite3.connect(machine.places.store)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        save(machine, "store.sql", "\n".join([*database.iterdump(), f"PRAGMA user_version = {version};"]))
    files = {
        str(path.relative_to(machine.home)): stored_text(path)
        for path in sorted(machine.home.rglob("*"))
        if path.is_file() and path.name not in ("store.sqlite", "governor.log")
    }
    save(machine, "files.json", json.dumps(files, indent=0))
    machine.wait(*(job["id"] for job in machine.status()["jobs"]))
    answers = [json.dumps(answer(machine, job)) for job in machine.status()["jobs"]]
    save(machine, "answers.json", "[\n" + ",\n".join(answers) + "\n]")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root, contextlib.closing(Released(Path(root))) as released:
        record(released)
