"""Leaks and spikes in real PyTorch and CuPy programs are each traced to the right line."""

import json
import sys
import time
from dataclasses import dataclass, field
from importlib.util import find_spec

import pytest
from gpu.gpu_harness import PROGRAMS, Attended, left_s
from harness import ELBOWROOM, START_TIMEOUT_S

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (find_spec("torch") and find_spec("cupy")), reason="needs torch and cupy"),
]
PROGRAM = PROGRAMS / "filling.py"
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
CASES = {  # the trend, words of the first fix, and the job's variables
    "validation": ("leak", "Run validate() under torch.no_grad()", {}),
    "scoring": ("leak", "Run the evaluation under torch.no_grad()", {}),
    "kept_features": ("leak", "Find the list", EXPANDABLE),
    "broadcast": ("spike", "in chunks", EXPANDABLE),
    "cupy_frames": ("leak", "Find the list", {}),
    "cupy_distances": ("spike", "in chunks", {}),
}
LAYERS_BYTES = 12 * 4 * 4097 * 4096


@dataclass(repr=False)
class Record(Attended):
    said: str = ""
    found: dict = field(default_factory=dict)


@pytest.fixture(scope="module")
def records(open_stage):
    """They start side by side, since that is slow. Each fills the whole GPU, so they fail one at a time."""
    with open_stage() as stage:
        records = {}
        for case, (*_, variables) in {"training": ({},), **CASES}.items():
            command = [sys.executable, PROGRAM, case]
            records[case] = Record(stage.run(case, command, "--max-wait", "0.1s", **variables))
        deadline = time.monotonic() + START_TIMEOUT_S
        for record in records.values():
            with record.blamed():
                record.program.expect("ready", left_s(deadline))
        jobs = stage.jobs()
        for case, record in records.items():
            ask = [*ELBOWROOM, "memory", "--json", jobs[case]["id"]]
            with record.blamed():
                answer = case == "training" and stage.call(ask)
                record.program.send()
                record.program.finish()
                [record.found] = json.loads(answer or stage.call(ask))["gpus"]
            notes = [each.read_text()[:3000] for each in stage.home.rglob(f"flights/{ask[-1]}/[mu]*-*.v1")]
            record.said = record.program.stderr
            record.story = "\n".join([record.failure, record.said[-2500:], json.dumps(record.found), *notes])
        return records


def marked(name):
    lines = enumerate(PROGRAM.read_text().splitlines(), 1)
    return next(number for number, line in lines if name in line.partition("# holds:")[2].split())


@pytest.mark.parametrize("case", CASES)
def test_it_is_traced_to_its_line(records, case):
    record, (trend, fix, _) = records[case], CASES[case]
    print(record.story)
    found, first = record.found, record.found["lines"][0]
    assert (found["trend"], first["file"], first["line"]) == (trend, str(PROGRAM), marked(case))
    assert first["bytes"] > found["total_bytes"] / 2 and found["shortfall_bytes"] > 0
    assert (first["growth_bytes_per_second"] > 0) == (trend == "leak")
    assert found["library_bytes"] < found["total_bytes"] / 100 and found["context_bytes"] > 0
    assert fix in record.said.rpartition("\n  1. ")[2].partition("\n")[0]


def test_a_sound_training_is_steady_and_each_line_has_its_own(records):
    record = records["training"]
    print(record.story)
    held = {each["line"]: each["bytes"] / LAYERS_BYTES for each in record.found["lines"]}
    assert (record.found["trend"], record.found["findings"]) == ("steady", [])
    shares = [held[marked(name)] for name in ("weights", "gradients", "moments")]
    assert shares == pytest.approx([1, 1, 2], abs=0.15)
