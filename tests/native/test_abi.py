"""The Python side of native/abi is up to date, and lays out each struct as the C compiler does."""

import ctypes
import os
import re
import runpy
import subprocess
from pathlib import Path

import pytest

from elbowroom._cuda import abi
from elbowroom._cuda.error_codes import STICKY, CudaError
from elbowroom._injected import helper

ROOT = Path(__file__).parents[2]


def test_the_generated_python_is_up_to_date():
    files = runpy.run_path(str(ROOT / "tools/generate_abi.py"))["generate"]()
    stale = [path.name for path, text in files.items() if path.read_text() != text]
    assert not stale, "run `python tools/generate_abi.py`"


def test_every_struct_has_the_compilers_layout():
    program = '#include <stddef.h>\n#include "abi/executor.h"\n'
    headers = (ROOT / "native/abi/shared_page.h").read_text() + (ROOT / "native/abi/executor.h").read_text()
    for name in re.findall(r"(?m)^struct (\w+) {", headers):
        struct = getattr(abi, name.title().replace("_", ""))
        program += f'_Static_assert(sizeof(struct {name}) == {ctypes.sizeof(struct)}, "{name}");\n'
        for field, _ in struct._fields_:
            offset = getattr(struct, field).offset
            program += f'_Static_assert(offsetof(struct {name}, {field}) == {offset}, "{field}");\n'
    assert "rescue_notes" in program
    command = [*os.environ.get("CC", "cc").split(), "-fsyntax-only", f"-I{ROOT}/native", "-xc", "-"]
    subprocess.run(command, input=program, text=True, check=True)


def test_the_shim_copies_every_field_of_the_helpers_request_and_reply():
    source = (ROOT / "native/shim/reclaim/python.c").read_text()
    copied = set(re.findall(r"\b(?:SET|NUMBER)\((\w+)\)", source)) - {"field"} | {"where", "pools"}
    fields = vars(helper.HelperRequest) | vars(helper.HelperReply)
    assert copied == {name for name in fields if not name.startswith("_")}


def test_the_error_codes_are_nvidias():
    results = pytest.importorskip("cuda.bindings.driver").CUresult
    assert {f"CUDA_ERROR_{error.name}": error.value for error in CudaError}.items() <= {
        result.name: int(result) for result in results
    }.items()
    assert STICKY.issubset(CudaError)
