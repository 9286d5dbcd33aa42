"""Tells a command's name, its family of learned sizes and the GPUs that it wants, without running it."""

import hashlib
import math
import os
import re
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from elbowroom._base.errors import UserError
from elbowroom._config.shell.programs import Program, programs_of, split_options

_MAX_NAME_CHARACTERS = 60
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_UNINFORMATIVE = ("env", "cd", "export", "set", "unset", "mkdir", "module", "for", "echo", "printf")
_SHELL_WORDS = ("exec", "case", "esac", "function", "select", "shopt", "shift", "local", "alias")
_LEAVING_TOOLS = ("srun", "apptainer", "singularity", "enroot")
_STARTS_CONTAINER = ("run", "exec", "start", "restart", "up")
_ESCAPING_VERBS = {
    "docker": _STARTS_CONTAINER,
    "docker-compose": _STARTS_CONTAINER,
    "nvidia-docker": _STARTS_CONTAINER,
    "podman": _STARTS_CONTAINER,
    "podman-compose": _STARTS_CONTAINER,
    "nerdctl": _STARTS_CONTAINER,
    "kubectl": ("run", "exec"),
}
_VALUED_BEFORE_VERB = (
    "-H --host -c --context --config -l --log-level --tlscacert --tlscert --tlskey --url --connection --root "
    "--runtime -a --address -n --namespace -f --file -p --project-name --project-directory --profile "
    "--env-file --progress --kubeconfig --cluster --user -s --server --as"
)
_VLLM_SIZES = (
    ("--tensor-parallel-size", "-tp"),
    ("--pipeline-parallel-size", "-pp"),
    ("--data-parallel-size", "-dp"),
)


class OwnGpus(NamedTuple):
    variable: str | None = None  # a value of CUDA_VISIBLE_DEVICES that covers all of its programs
    by_bus: bool | None = None  # whether it numbers them by PCI address, if it sets CUDA_DEVICE_ORDER
    is_unreadable: bool = False  # it changes the variable, but to what only running it would show


def own_gpus(line_or_argv: str | Sequence[str]) -> OwnGpus:
    """Return the GPUs that a command chooses for itself, whichever it is given."""
    programs = programs_of(line_or_argv)
    settings = [dict(program.variables) for program in _work(programs) or programs]
    values = [each[_VISIBLE] for each in settings if _VISIBLE in each]
    values = [value for value in values if value not in (f"${_VISIBLE}", f"${{{_VISIBLE}}}")]
    lists = [value for value in values if value is not None and re.fullmatch(r"[\w, /-]*", value)]
    if len(lists) < len(values):
        return OwnGpus(is_unreadable=True)
    showing = [value for value in lists if value.strip() not in ("", "-1")]
    if not showing:  # hiding the GPUs from one program says nothing about the next
        return OwnGpus("" if lists and len(lists) == len(settings) else None)
    entries = dict.fromkeys(entry.strip() for value in showing for entry in value.split(",") if entry.strip())
    orders = [each["CUDA_DEVICE_ORDER"] for each in settings if "CUDA_DEVICE_ORDER" in each]
    return OwnGpus(",".join(entries), orders[-1] == "PCI_BUS_ID" if orders else None)


def family(argv: Sequence[str], which: Callable[[str], str | None], cwd: str) -> str:
    """Return a key shared by commands with the same program and interpreter, whatever their arguments."""
    parts, programs = [], programs_of(argv)
    for program in _work(programs) or programs[-1:]:
        directory = _resolve(cwd, program.directory)
        if "/" in program.executable:
            executable = _resolve(directory, program.executable)
        elif program.environment:
            executable = program.executable  # the search path will be another than ours
        else:
            executable = _resolve(directory, which(program.executable) or program.executable)
        # Symlinks are not followed, since every venv's python leads to the same file. But the pythons
        # in one directory are nearly always one interpreter, unless they name a minor version.
        executable = re.sub(r"(?<![^/])python3$", "python", executable)
        target = _resolve(directory, program.target) if program.kind == "script" else program.target
        # `source .venv/bin/activate` and `uv run` mean another interpreter in each directory.
        environment = (directory, *program.environment) if program.environment else ()
        parts.append((environment, executable, program.kind, target))
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def short_name(argv: Sequence[str]) -> str:
    """Return what to call a command in messages, such as `train.py`."""
    programs = [each for each in programs_of(argv) if each.name not in _SHELL_WORDS] or programs_of(argv)
    setup = [program for program in programs if program.name not in _UNINFORMATIVE]
    program = next(iter(_work(programs) or setup or programs[-1:]), Program())
    names = {
        "script": "" if program.target in ("-", "/dev/stdin") else os.path.basename(program.target),
        "module": program.target,
        "code": f"{program.name} -c",
    }
    name = names.get(program.kind) or program.name or "?"
    return "".join(character if character.isprintable() else "?" for character in name[:_MAX_NAME_CHARACTERS])


def starts_many(line: str) -> bool:
    """Return whether a line starts programs side by side: by a loop with `&`, `xargs -P` or `parallel`."""
    pattern = r"\bdo\s.*[^&>]&\s*done\b|(?:^|[|;&] *)(?:parallel |xargs (?:.* )?(?:-\w*P|--max-procs))"
    return bool(re.search(pattern, line)) and not escaping_tool(line)


def refuse_unreachable(line_or_argv: str | Sequence[str], num_gpus: int | None) -> None:
    """Refuse a command that would escape, or that wants several GPUs and has not said how many or which."""
    if tool := escaping_tool(line_or_argv):
        place = "Slurm job" if tool == "sbatch" else "container"
        raise UserError(
            f"{tool} starts the work outside Elbowroom's reach; run elbowroom inside the {place} instead"
        )
    count, tool = several_gpus(line_or_argv)
    if count and num_gpus is None and not own_gpus(line_or_argv).variable:
        block = f", or start the line with [gpus={count}]" if isinstance(line_or_argv, str) else ""
        raise UserError(f"{tool} wants {count} GPUs here, but a job gets one; add --num-gpus {count}{block}")


def _work(programs: list[Program]) -> list[Program]:
    return [program for program in programs if program.is_work]


def _resolve(directory: str, path: str) -> str:
    return os.path.normpath(path if path.startswith("~") else os.path.join(directory, path))


def several_gpus(line_or_argv: str | Sequence[str]) -> tuple[int, str]:
    """Return the largest visible demand for more than one GPU, and who makes it; otherwise 0."""
    demands = [(_gpus(program), program.launcher or "vLLM") for program in programs_of(line_or_argv)]
    return max((demand for demand in demands if demand[0] > 1), default=(0, ""))


def _gpus(program: Program) -> int:
    options = dict(program.launcher_options)
    if program.launcher == "torchrun":
        # argparse takes any unambiguous prefix, and `--nproc` is a common one.
        names = [name for name in options if name.startswith("--np") and "--nproc-per-node".startswith(name)]
        return _count(options[names[-1]]) if names else 0
    if program.launcher == "accelerate":
        if "--cpu" in options:
            return 0
        if "--num-processes" in options:
            return _count(options["--num-processes"]) // (_count(options.get("--num-machines", "")) or 1)
        return max(2, len(options.get("--gpu-ids", "").split(","))) if "--multi-gpu" in options else 0
    if program.launcher == "deepspeed":
        slots = re.fullmatch("[^@:]+:([0-9,]+)", options.get("--include", options.get("-i", "")))
        count = options.get("--num-gpus", options.get("--num-accelerators", ""))
        return len(slots[1].split(",")) if slots else _count(count)
    if program.name == "vllm" or (program.kind == "module" and program.target.startswith("vllm.")):
        words = [part for word in program.arguments for part in word.replace("_", "-").split("=", 1)]
        following = dict(pairwise(words))
        return math.prod(
            _count(following.get(long, following.get(short, "1"))) for long, short in _VLLM_SIZES
        )
    return 0


def _count(text: str) -> int:
    """Return a number, or 0 for `auto`, `gpu`, `$N` and whatever else only the launcher can work out."""
    return int(text) if re.fullmatch("[0-9]{1,4}", text) else 0


def escaping_tool(line_or_argv: str | Sequence[str]) -> str | None:
    """Return the tool through which a command would start its work outside its own process tree, if any."""
    for program in programs_of(line_or_argv):
        if program.name == "sbatch" and not {"--help", "--version", "--test-only"} & {*program.arguments[:1]}:
            return program.name
        if program.name in _ESCAPING_VERBS and _verb(program.arguments) in _ESCAPING_VERBS[program.name]:
            return program.name
    return None


def leaving_tool(line_or_argv: str | Sequence[str]) -> str | None:
    """Return the tool through which a command's work may leave its process tree or the shim."""
    for program in programs_of(line_or_argv):
        for tool in (program.name, *(each.partition(" ")[0] for each in program.environment)):
            if tool in _LEAVING_TOOLS:
                return tool
    return None


def _verb(arguments: Sequence[str]) -> str | None:
    takes_value = _VALUED_BEFORE_VERB.split().__contains__
    _, words = split_options(arguments, takes_value)
    if words and words[0] in ("container", "compose"):
        _, words = split_options(words[1:], takes_value)
    return words[0] if words and words[1:] != ["--help"] else None
