import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from elbowroom._base.errors import UserError
from elbowroom._config.shell.commands import (
    OwnGpus,
    escaping_tool,
    family,
    own_gpus,
    refuse_unreachable,
    several_gpus,
    short_name,
)
from elbowroom._config.shell.syntax import simple_commands


def family_of(command, cwd="/p", prefix="/venv"):
    return family(shlex.split(command), lambda name: f"{prefix}/bin/{name}", cwd)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("A=1 B='x y' python a.py C=2", ["A=1", "B=x y", "python", "a.py", "C=2"]),
        ("(>out python a.py 2 < in) 2>&1 # b", ["python", "a.py", "2"]),
        ('run "$(date "+%s"; true)" \'\' a\\ b', ["run", '$(date "+%s"; true)', "", "a b"]),
        ("if run; fi", ["run"]),
        ("echo 'open", ["echo", "open"]),
    ],
)
def test_words(line, words):
    assert simple_commands(line) == [words]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("V=1 python a.py", OwnGpus("1")),
        ("nohup env A=2 V=1 python a.py > log &", OwnGpus("1")),
        ("export A=2 V=1; cd x && python a.py | tee log", OwnGpus("1")),
        ("V=1; python a.py", OwnGpus("1")),
        ("V=0 bash -c 'V=1 python a.py'", OwnGpus("1")),
        ("V=1 bash -c 'cd x; python a.py'", OwnGpus("1")),
        ("V=1 sleep 1", OwnGpus("1")),
        ("python prepare.py && V='2, 0' python a.py", OwnGpus("2,0")),
        ("V=0 python a.py & V=1,0 python b.py; wait", OwnGpus("0,1")),
        ("CUDA_DEVICE_ORDER=PCI_BUS_ID V=1 python a.py", OwnGpus("1", by_bus=True)),
        ("V=-1 python a.py", OwnGpus("")),
        ("V= python prepare.py && python a.py", OwnGpus()),
        ("V=1 nvidia-smi; python a.py V=1", OwnGpus()),
        ("python a.py; export V=1", OwnGpus()),
        ("V=$CUDA_VISIBLE_DEVICES python a.py", OwnGpus()),
        ("V=$((N % 2)) python a.py", OwnGpus(is_unreadable=True)),
        ("unset CUDA_VISIBLE_DEVICES; python a.py", OwnGpus(is_unreadable=True)),
        ("env -u CUDA_VISIBLE_DEVICES python a.py", OwnGpus(is_unreadable=True)),
    ],
)
def test_the_gpus_that_a_command_chooses(line, expected):
    line = line.replace("V=", "CUDA_VISIBLE_DEVICES=")
    assert own_gpus(line) == own_gpus(["nice", "sh", "-c", line]) == expected


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("sleep 2; echo a", "sleep"),
        ("cd x; A=1; cat a | wc", "cat"),
        ("git pull && pip install -e . && python a.py; echo done", "a.py"),
        ("cd x", "cd"),
    ],
)
def test_a_line_is_named_after_its_work(line, name):
    assert short_name(["bash", "-c", line]) == name


@pytest.mark.parametrize(
    "command",
    [
        "python3 -u -W ignore -Xdev ./train.py --lr 2",
        "/venv/bin/python /p/train.py",
        "env -u X SEED=1 nice -n 5 time -v timeout -k 1 5h stdbuf -oL python train.py",
        "env -C / -S 'python -u' p/train.py",
        "bash -euo pipefail -c 'mkdir -p x; cd x && A=1 python ../train.py 2>&1 | tee log'",
    ],
)
def test_one_family(command):
    assert family_of(command) == family_of("python train.py")
    assert short_name(shlex.split(command)) == "train.py"


@pytest.mark.parametrize(
    ("launcher", "options"),
    [
        ("torchrun", "--standalone --nproc_per_node 2"),
        ("torchrun", "--new-switch --nnodes=1 --other-switch"),
        ("python -m torch.distributed.launch", "--use_env --master_port 1"),
        ("accelerate launch", "--config_file a.yaml --multi_gpu"),
        ("deepspeed", "--num_gpus 2"),
        ("uv run", "--no-sync --env-file x"),
    ],
)
def test_launchers_are_seen_through(launcher, options):
    assert family_of(f"{launcher} {options} a.py --lr 1") == family_of(f"{launcher} a.py")
    assert short_name(shlex.split(f"{launcher} {options} a.py")) == "a.py"


def test_different_families():
    commands = [
        *("python a.py", "python b.py", "python3.12 a.py", "python -m a", "python -um b", "./a.py"),
        *("python -c 1", "python -c 2", "bash a.sh", "bash b.sh", "torchrun -m a", "torchrun -m b"),
        *("conda run -n x python a.py", "conda run -n y python a.py", "uv run a.py"),
        *("bash -c 'conda activate x; python a.py'", "bash -c 'python a.py && python b.py'"),
    ]
    families = [
        *map(family_of, commands),
        family_of("python a.py", "/q"),
        family_of("python a.py", prefix="/w"),
    ]
    assert len(set(families)) == len(families)


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("torchrun --nproc-per-node 2 a.py", 2),
        ("torchrun --standalone --nproc_per_node=4 -m pkg", 4),
        ("nice python -m torch.distributed.run --nnodes 1 --nproc 8 a.py", 8),
        ("torchrun --nproc-per-node 1 a.py", None),
        ("torchrun --nproc-per-node gpu a.py", None),
        ("torchrun a.py --nproc-per-node 2", None),
        ("torchrun -m pkg --nproc-per-node 2", None),
        ("python a.py --nproc-per-node 2 -tp 2", None),
        ("accelerate launch --num_processes 8 --num_machines 2 a.py", 4),
        ("accelerate launch --multi_gpu a.py --num_processes 8", 2),
        ("accelerate launch --cpu --num_processes 8 a.py", None),
        ("deepspeed --num_gpus=3 a.py", 3),
        ("deepspeed --include localhost:0,1 a.py", 2),
        ("vllm serve model -tp 2 --pipeline_parallel_size=2", 4),
        ("python -m vllm.entrypoints.openai.api_server --tensor-parallel-size 2", 2),
    ],
)
def test_gpus_wanted(command, count):
    assert several_gpus(shlex.split(command))[0] == (count or 0)


@pytest.mark.parametrize(
    ("command", "tool"),
    [
        ("sudo -u me env A=1 /usr/bin/docker --context x run image", "docker"),
        ("docker compose -f a.yml up", "docker"),
        ("podman container exec x y", "podman"),
        ("kubectl -n x exec pod", "kubectl"),
        ("sh -c 'cd x; sbatch a.sh'", "sbatch"),
        ("docker ps", None),
        ("docker logs run", None),
        ("command -v sbatch", None),
        ("echo docker run", None),
        ("apptainer exec a.sif python a.py", None),
    ],
)
def test_escapes(command, tool):
    assert escaping_tool(shlex.split(command)) == tool


def test_refusals_look_at_every_command_of_a_line():
    line = "python prepare.py && A=1 torchrun --nproc-per-node 2 a.py"
    with pytest.raises(UserError, match="add --num-gpus 2"):
        refuse_unreachable(line, None)
    refuse_unreachable(line, 1)
    with pytest.raises(UserError, match="inside the container"):
        refuse_unreachable("python a.py; docker run x", 1)
    refuse_unreachable("echo 'a; docker run x' # ; sbatch x", None)


WORDS = "env -S bash -c python -m torchrun accelerate launch docker compose uv run timeout cd - -- A=1 a.py"


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*WORDS.split(), "", "$(", "\udce9", *"'\"`\\;()>#\n"]), max_size=8))
def test_any_command_can_be_described(argv):
    for words in (argv, ["bash", "-c", " ".join(argv)]):
        assert family(words, lambda name: None, "/p")
        assert short_name(words).isprintable()
        assert several_gpus(words) == (0, "")
        escaping_tool(words)
        own_gpus(words)


@pytest.mark.parametrize(
    ("line", "name"),
    [("python - < a.py", "python"), ("exec > log; python a.py", "a.py"), ("exec 2>&1; sleep 1", "sleep")],
)
def test_a_job_is_not_named_after_the_shells_own_words(line, name):
    assert short_name(["bash", "-c", line]) == name
