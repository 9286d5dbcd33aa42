import os
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elbowroom._base.units import Size
from elbowroom._config.jobfile import MAX_LINE_BYTES, BadLine, Line, Reader, ScriptSign
from elbowroom._config.options import Options, with_values

GIB = 1 << 30
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
SAMPLE = "# 上 sweep \\\n\n[vram=2G] python a.py \\\n  --name é上\n\t echo 'b'  "
repeatable = settings(derandomize=True, database=None, deadline=None, max_examples=200)


def read(data, step=1 << 20):
    data = data.encode() if isinstance(data, str) else data
    reader = Reader()
    lines = [line for at in range(0, len(data), step) for line in reader.feed(data[at : at + step])]
    return lines + reader.close()


def commands(data):
    return [line.command if isinstance(line, Line) else None for line in read(data)]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_files_as_people_save_them(encoding, ending):
    data = SAMPLE.replace("\n", ending).encode(encoding)
    expected = [
        Line(3, "python a.py   --name é上", "[vram=2G] python a.py   --name é上", {"vram": "2G"}),
        Line(5, "echo 'b'", "echo 'b'", {}),
    ]
    assert read(data) == read(data, step=1) == expected


@pytest.mark.parametrize("ending", ["\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_line_arrives_with_its_ending(encoding, ending):
    assert Reader().feed(f"w{ending}".encode(encoding)) == [Line(1, "w", "w", {})]


@pytest.mark.parametrize(
    "text",
    [
        "echo a\\\nb \\\n  c",
        "echo a\\\\\necho b",
        "echo a\\\\\\\nb",
        "echo a # not continued \\\necho b",
        "echo a#b \\\nc",
        "echo a\\\n#b \\\nc",
        "echo '#' \\\nb",
        "echo 'a\\\nb'",
        'echo "a\\\nb"',
        'echo "it\'s" \\\nb',
        "echo $'it\\'s' \\\nb",
        'echo "$(echo "it\'s")" $((1 + (2))) ${#1} \\\n`echo b`',
        "echo a # it's\necho b",
        "echo a \\\n\necho b",
        "echo a\\ \necho b",
        "false &&\n# why\n\n echo a\necho b |\n tr b c",
        "[ -d / ] && echo a\n[[ -d / ]] && echo b\n[ a=b ] && echo c\n[ share = x ] || echo d",
    ],
)
def test_the_jobs_do_what_bash_does_with_the_file(text):
    def output(script):
        return subprocess.run(["bash", "-c", script], capture_output=True, check=False).stdout

    assert b"".join(map(output, commands(text))) == output(text) != b""


@pytest.mark.parametrize(
    ("block", "options"),
    [
        ("[vram=18000] ", Options(vram=Size(18000 << 20))),
        ("[VRAM=1.5gib GPUS=2 timeout=90]", Options(vram=Size(3 * GIB // 2), num_gpus=2, timeout=90)),
        ("[ vram=1G vram=2G retries=2 ] ", Options(vram=Size(2 * GIB), retries=2)),
        ("[] ", Options()),
        ("[vram = 20 GB, devices=0,2, alone] ", Options(vram=Size(20 * GIB), devices=(0, 2), alone=True)),
        ("[--max-wait=1m num_gpus=0 share=no] ", Options(max_wait=60, num_gpus=0)),
        ('[label="run [1] of 2"] ', Options(label="run [1] of 2")),
        ("[label=lr=0.1] \\\n ", Options(label="lr=0.1")),
    ],
)
def test_blocks(block, options):
    (line,) = read(block + "[ -f x ] && echo [a]")
    assert (line.command, line.notes) == ("[ -f x ] && echo [a]", ())
    assert with_values(Options(), line.values) == options


def test_a_cancelled_line_runs_nothing():
    (line,) = read("[vram=1G cancel] python a.py")
    assert line.cancelled and line.notes and line.command == ""


@pytest.mark.parametrize(
    ("text", "command", "note"),
    [
        ("[vram=18] a", "a", "18 MiB"),
        ("a \\ \t\nb", "a b", "spaces follow"),
        ("a \\", "a", "ends after a backslash"),
        ("a > log &", "a > log &", "no & is needed"),
        ("wait", "wait", "holds the lines below"),
    ],
)
def test_surprises_get_a_note(text, command, note):
    (line,) = read(text)
    assert line.command == command
    assert note in " ".join(line.notes)


@pytest.mark.parametrize("text", ["cd runs && python a.py", "SEED=1 python a.py", "source run.sh"])
def test_ordinary_lines_get_none(text):
    assert read(text) == [Line(1, text, text, {})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[vrma=1G] a", "did you mean vram"),
        ("[vram=lots] a", "vram: 'lots' is not a size"),
        ("[vram] a", "no value"),
        ("[vram= gpus=2] a", "not a size"),
        ("[ram=8] a", "ambiguous"),
        ("[vram=1G a", "close them"),
        ("[vram=1G] # a", "no command"),
        ("[vram=1G] [gpus=2] a", "two blocks"),
        ("[gpus=3 devices=0] a", "more than"),
        ("[retries=x] a", "not a count"),
        ("echo it's", "never closed"),
        ("  --lr 1", "line above"),
        ("done", "never begun"),
        ("ab\0c", "NUL"),
        ("ab\0c \\\n c", "NUL"),
        pytest.param("é" * (MAX_LINE_BYTES // 2 + 1), "100 KiB", id="wide"),
        pytest.param("a" * 3 * MAX_LINE_BYTES + " \\\n b", "100 KiB", id="long"),
    ],
)
def test_a_bad_line_does_not_stop_later_ones(text, message):
    bad, good = read(f"{text}\nnext\n", step=4096)
    assert isinstance(bad, BadLine) and bad.number == 1 and message in bad.message
    assert good.command == "next"


@pytest.mark.parametrize(
    "text",
    [
        "for n in 1 2; do\n rm -r x/$n\ndone",
        "for n in 1 2\ndo\n for m in a; do\n  echo done\n done\n b\ndone > log",
        "for ((n = 1; n << 1; n++)); do\n a\ndone",
        "cat list | while read n; do\n # it's done\n a\ndone",
        "if a; then\n b\nelif c; then\n d\nelse\n e\nfi",
        "case $a in\n x) b;;\n (y)\n c;;\nesac",
        "f() {\n a\n}",
        "function f {\n a\n}",
        "(\n a\n) &",
        "seeds=(\n 1\n)",
        "python - <<EOF\nimport os\nit's\n EOF\nEOF",
        "cat <<-'A' > x << B\n\ta\n\tA\nb\nB",
        "cat <<- A\n\ta\n\tA",
        "if a; then\n cat <<E\nfi\nE\n b\nfi",
        'python -c "\nimport os\n"',
        "bash -c 'cd x\nrm y'",
        "a=$(\n b\n)",
        "[vram=1G] while a; do\n b\ndone",
        "[vrma=1G] while a; do\n b\ndone",
        "[cancel] for n in 1; do\n a\ndone",
    ],
)
def test_a_construct_on_several_lines_makes_a_script(text):
    [sign] = read(f"{text}\nnext\n")
    assert isinstance(sign, ScriptSign) and sign.number == 1


@pytest.mark.parametrize(
    "text",
    [
        "for n in 1 2; do if a; then b; fi; done",
        "case $a in x) b;; (y) c;; esac",
        "f() { a; }; f",
        "echo for if { function case",
        "a <<< word; ((n = 1 << 2)); echo $((1 << 2)) '<<E' \\(",
        "[[ a =~ (b|c) ]] && { d; }",
        "import -window root x.png",
    ],
)
def test_a_construct_on_one_line_is_a_job(text):
    assert commands(f"{text}\nnext") == [text, "next"]


@pytest.mark.parametrize(
    "start", ["#!/usr/bin/env python3", '"""Trains."""', "import os, sys", "from a.b import c", "def main():"]
)
def test_nothing_in_a_python_program_is_a_command(start):
    [bad] = read(f"{start}\nprint(1)\n")
    assert "`elbowroom run`" in bad.message


def test_an_unfinished_last_command_is_not_run():
    assert commands("a\nb &&\n") == ["a", None]
    assert commands("echo hi".encode("utf-16")[:-1]) == [None]


@pytest.mark.parametrize("start", [b"\x80\x04\x95\x00\x00", b"\x89PNG\r\n", b"{\\rtf1\\ansi", b"PK\x03\x04"])
def test_nothing_in_a_binary_file_is_a_command(start):
    assert commands(start + b"\necho a\n") == [None]


def test_other_encodings_reach_the_shell_unchanged():
    assert list(map(os.fsencode, commands(b"cat caf\xe9\n"))) == [b"cat caf\xe9"]


def test_a_replacement_character_is_damage_only_in_utf_16():
    assert commands("tr -d \ufffd\n") == ["tr -d \ufffd"]
    assert commands("a\nb \ud800\nc\n".encode("utf-16", "surrogatepass")) == ["a", None, "c"]


def test_files_joined_with_cat():
    assert commands("a\r\n".encode("utf-8-sig") * 2 + b"\x1a") == ["a", "a"]


FRAGMENTS = [*"\n\r\\'\"`#[] =()|aé上\0\ufeff", "\r\n", "\\\n", "$(", "${", "&&", "vram=1G", "echo "]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=30).map("".join)


@repeatable
@given(st.binary() | st.builds(str.encode, texts, st.sampled_from(ENCODINGS)), st.integers(1, 7))
def test_the_result_never_depends_on_the_cuts(data, step):
    lines = read(data)
    assert read(data, step) == lines
    for line in lines:
        assert "\0" not in line.command if isinstance(line, Line) else line.message.isprintable()
