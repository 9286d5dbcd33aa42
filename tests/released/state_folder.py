"""Installs the state folder that release 0.1.0 wrote, as if it had written it on this machine.

The names and keys here are computed as 0.1.0 computed them. They are stored formats: if a test fails, the
product has lost what its users stored, so change neither this file nor `state-0.1.0`.
"""

import contextlib
import hashlib
import json
import os
import re
import shlex
import sqlite3
import sys
from pathlib import Path

FIXTURE = Path(__file__).parent / "state-0.1.0"
PYTHON = str(Path(sys.executable).with_name("python"))

# It takes as many MiB as its last argument says.
ALLOCATE = """\
import ctypes, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0), cuda.cuCtxSetCurrent(context)
sys.exit(cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(int(sys.argv[-1]) << 20)))
"""
PROGRAMS = dict.fromkeys(("a.py", "b.py", "c.py", "sub/d.py", "e.py", "f.py", "family.py"), ALLOCATE) | {
    "tool": f"#!/usr/bin/env python\n{ALLOCATE}",
    "activate": "",
}
LARGE, SMALL = 3000, (10, 20)
FAMILY = "python family.py"  # it has run only with LARGE; the others with each of SMALL too
RESUMED = ["echo a >> ran", "[label=b] echo 'é' >> ran", "echo a >> ran", "test -e mended && echo c >> ran"]


def learned_commands(work):
    """Return each command with a learned size, and its environment, executable, kind and target."""
    return {
        FAMILY: ((), PYTHON, "script", f"{work}/family.py"),
        "python a.py --size": ((), PYTHON, "script", f"{work}/a.py"),
        "SEED=1 python3 -u b.py": ((), PYTHON, "script", f"{work}/b.py"),
        "python -m c": ((), PYTHON, "module", "c"),
        "cd sub && python d.py": ((), PYTHON, "script", f"{work}/sub/d.py"),
        "timeout 1h nice python e.py 'two words'": ((), PYTHON, "script", f"{work}/e.py"),
        "source ./activate; python f.py": ((work, "./activate"), "python", "script", f"{work}/f.py"),
        "./tool": ((), f"{work}/tool", "", ""),
    }


def digest(text, length=32):
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def placeholders(machine):
    """Return the value on this machine of each placeholder in the fixture."""
    work = str(machine.work)
    host = f"{os.uname().nodename}-uid{os.geteuid()}-{digest(repr((8 << 30,)), 12)}"
    values = {
        "@HOST@": re.sub(r"[^A-Za-z0-9.-]", "_", host),
        "@ROOT@": str(machine.work.parent),
        "@BIN@": str(Path(sys.executable).parent),
        "@BOOT@": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
        "@JOURNAL@": digest(work),
    }
    for number, (command, program) in enumerate(learned_commands(work).items()):
        values[f"@FAMILY-{number}@"] = family = digest(ascii([program]))
        for size in (LARGE, *SMALL):
            line = f"{command} {size}"
            words = shlex.split(line) if re.fullmatch(r"[\w=./ -]+", line) else [line]
            values[f"@COMMAND-{number}-{size}@"] = digest(ascii((family, work, words)))
    return values


def write_programs(machine):
    for name, text in PROGRAMS.items():
        (path := machine.work / name).parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o700)


def install(machine):
    """Fill the machine's home, and return what 0.1.0 answered for it, by job id."""
    values = placeholders(machine)

    def read(name):
        return re.sub(r"@[A-Z0-9-]+@", lambda found: values[found[0]], (FIXTURE / name).read_text())

    write_programs(machine)
    for name, text in json.loads(read("files.json")).items():
        (path := machine.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    store = machine.home / "simulated" / values["@HOST@"] / "store.sqlite"
    with contextlib.closing(sqlite3.connect(store)) as database:
        database.executescript(read("store.sql"))
    return {answer["status"]["id"]: answer for answer in json.loads(read("answers.json"))}
