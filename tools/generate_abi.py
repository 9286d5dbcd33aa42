"""Writes the Python side of native/abi. Run it after changing a file there; a test fails until you do.

It reads only the plain C that those headers use: numbers, enums with explicit values, callback types, and
structs with one field a line. tests/native/test_abi.py compares the layouts with the compiler's.
"""

import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOTICE = "Generated from native/abi by tools/generate_abi.py. Do not edit."
BEGIN, END = f"# {NOTICE}\n", "# End of the generated part.\n"
CTYPES = {"void": "None", "bool": "c_bool", "int": "c_int", "uint8_t": "c_uint8", "uint64_t": "c_uint64"}
INTEGERS = {"atomic_u64": "U64", "uint64_t": "U64", "_Atomic uint32_t": "U32"}

STRUCT_BASE = """
from collections.abc import Callable
from ctypes import CFUNCTYPE, Array, c_bool, c_char, c_int, c_uint8, c_uint32, c_uint64
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

if TYPE_CHECKING:  # Structure itself would accept a misspelt field
    from _ctypes import _CData, _PyCStructType

    class Structure(_CData, metaclass=_PyCStructType): ...
else:
    from ctypes import Structure

Chars = bytes  # which is also the name of some fields
U32 = Annotated[int, c_uint32]
U64 = Annotated[int, c_uint64]
_Class = TypeVar("_Class", bound=type[Any])


def _laid_out(cls: _Class) -> _Class:
    cls._fields_ = [(name, hint.__metadata__[0]) for name, hint in cls.__annotations__.items()]
    return cls
"""


def read(*names: str) -> str:
    return "".join((ROOT / "native/abi" / name).read_text() for name in names)


def camel(name: str) -> str:
    return name.title().replace("_", "")


def blocks(keyword: str, header: str) -> list[tuple[str, str, list[str]]]:
    """Return the comment, the name and the members of each enum or each struct."""
    found = []
    for comment, name, body in re.findall(rf"(?m)^(?:/\* (.*) \*/\n)?{keyword} (\w+) {{([^}}]*)}};", header):
        members = re.split("[,;]", re.sub(r"(?s)/\*.*?\*/", "", body))
        found.append((comment, name, [each.strip() for each in members if each.strip()]))
    return found


def fields(members: list[str]) -> Iterator[tuple[str, str, str]]:
    """Yield each field's C type, its name and, for an array, its length."""
    for member in members:
        if not (match := re.fullmatch(r"([\w ]+) (\w+)(?:\[(\w+)\])?", member)):
            raise ValueError(f"cannot read the field `{member}`; declare one plain field or array a line")
        yield match[1], match[2], match[3]


def constants(header: str) -> str:
    numbers = re.findall(r"(?m)^#define (\w+) (0x[\da-f]+|\d+)", header)
    return "".join(f"{name} = {value.upper().replace('X', 'x')}\n" for name, value in numbers)


def python_class(head: str, comment: str, lines: list[str]) -> str:
    return f'\n\n{head}:\n    """{comment}"""\n\n' + "".join(f"    {line}\n" for line in lines)


def enums(header: str) -> str:
    """Return a class for each enum. The members lose their common first word."""
    return "".join(
        python_class(
            f"class {camel(name)}({'IntFlag' if 'as bits' in comment else 'IntEnum'})",
            comment,
            [member.partition("_")[2] for member in members],
        )
        for comment, name, members in blocks("enum", header)
    )


def callbacks(header: str) -> str:
    text = ""
    for result, name, parameters in re.findall(r"typedef (\w+) \(\*(\w+)\)\((.*)\);", header):
        types = [result, *(each.split()[0] for each in parameters.split(","))]
        text += f"{camel(name)} = CFUNCTYPE({', '.join(CTYPES[each] for each in types)})\n"
    return text


def annotation(kind: str, length: str | None, header: str) -> str:
    """Return a field's type for mypy, annotated with its type for ctypes."""
    if kind == "char":
        return f"Annotated[Chars, c_char * {length}]"
    if length:
        item = CTYPES.get(kind) or camel(kind.removeprefix("struct "))
        return f"Annotated[Array[{item}], {item} * {length}]"
    if callback := re.search(rf"typedef (\w+) \(\*{kind}\)\((.*)\);", header):
        parameters = ", ".join("int" for _ in callback[2].split(","))
        return f"Annotated[Callable[[{parameters}], {callback[1].replace('void', 'None')}], {camel(kind)}]"
    return INTEGERS[kind]


def structures(header: str) -> str:
    return "".join(
        python_class(
            f"@_laid_out\nclass {camel(name)}(Structure)",
            comment,
            [f"{field}: {annotation(kind, length, header)}" for kind, field, length in fields(members)],
        )
        for comment, name, members in blocks("struct", header)
    )


def helper_part() -> str:
    """Return the definitions for helper.py, which can import neither ctypes nor enum."""
    header, defaults = read("helper.h"), {"char": 'b""', "bool": "False"}
    text = constants(header) + "".join(
        f"{each}\n" for *_, members in blocks("enum", header) for each in members
    )
    for comment, name, members in blocks("struct", header):
        lines = [f"{field} = {defaults.get(kind, 0)}" for kind, field, _ in fields(members)]
        text += python_class(f"class {camel(name)}", comment, lines)
    return f"{BEGIN}{text}\n\n{END}"


def error_codes() -> str:
    rows = re.findall(r"(?m)^CUDA_ERROR\((\w+), (\d+), (\w+),", read("cuda_errors.def"))
    members = [f"{name} = {code}" for name, code, _ in rows]
    sticky = ", ".join(code for _, code, breaks in rows if breaks != "CALL")
    return (
        "\nfrom enum import IntEnum\n"
        + python_class("class CudaError(IntEnum)", "The driver's names, without `CUDA_ERROR_`.", members)
        + "\n\n# After one of these, the context or the whole process can do no more work.\n"
        + f"STICKY = frozenset({{{sticky}}})\n"
    )


def generate() -> dict[Path, str]:
    """Return the text that each generated file is to have."""
    page, executor, package = read("shared_page.h"), read("executor.h"), ROOT / "src/elbowroom"
    modules = {
        "_model/shim_enums.py": (
            "The states that a shim and its governor tell each other.",
            "\nfrom enum import IntEnum, IntFlag\n" + enums(page),
        ),
        "_cuda/abi.py": (
            "The structures that Python shares with the shim and the hooks. The headers describe each field.",
            f"{STRUCT_BASE}\n\n{constants(page)}{callbacks(executor)}{enums(executor)}"
            + structures(page + executor),
        ),
        "_cuda/error_codes.py": ("The CUDA driver's error codes.", error_codes()),
    }
    files = {
        package / name: f'"""{about}\n\n{NOTICE}\n"""\n{code}' for name, (about, code) in modules.items()
    }
    helper = package / "_injected/helper.py"
    before, _, rest = helper.read_text().partition(BEGIN)
    return files | {helper: before + helper_part() + rest.partition(END)[2]}


if __name__ == "__main__":
    for path, text in generate().items():
        path.write_text(text)
