"""Runs the blocks of docs/recipes.md as they stand, on simulated GPUs."""

import re
import shutil
from pathlib import Path

import pytest
from support.harness import until

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "docs" / "recipes.md").read_text()
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
SCRIPTS = {
    section.partition("\n")[0]: [text for language, text in BLOCK.findall(section) if language == "sh"]
    for section in PAGE.split("\n## ")[1:]
}


@pytest.fixture
def recipe(machine):
    """Saves each block that names its file, and gives a way to start a section's script."""
    shutil.copy(HERE / "programs" / "train.py", machine.work)
    for language, text in BLOCK.findall(PAGE):
        if language != "sh":
            (machine.work / text.partition("\n")[0].removeprefix("# ")).write_text(text)

    def start(heading, **options):
        [script] = SCRIPTS[heading]
        return machine.shell(script, **options)

    return start


def contend(machine, command):
    """Lets the trainings end, once one has had to wait for another."""

    def one_waits():
        assert command.status is None, command
        return (machine.work / "holding").exists() and {"blocked", "queued"} & set(machine.states())

    until(one_waits, command.__repr__)
    machine.touch("go")
    return command.succeeds()


def trained(machine):
    return sorted(map(float, (machine.work / "trained").read_text().split()))


def test_every_recipe_has_a_test():
    source = Path(__file__).read_text()
    assert [heading for heading in SCRIPTS if f'recipe("{heading}"' not in source] == []


def test_optuna(machine, recipe):
    pytest.importorskip("optuna")
    search = contend(machine, recipe("Optuna"))
    assert search.out == f"{{'lr': {trained(machine)[0]}}}\n"
    jobs = machine.status()["jobs"]
    assert {job["label"]: job["state"] for job in jobs} == {f"trial {each}": "finished" for each in range(8)}


def test_optuna_with_pruning(machine, recipe):
    storages = pytest.importorskip("optuna.storages")
    contend(machine, recipe("Optuna with pruning"))
    storage = storages.JournalStorage(storages.journal.JournalFileBackend(str(machine.work / "study.log")))
    trials = storage.get_all_trials(storage.get_study_id_from_name("lr"))
    assert len(trials) == 8
    assert sorted(trial.value / 2 for trial in trials) == trained(machine)


def test_hydra_multirun(machine, recipe):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    assert "is waiting for 5.0 GiB" in contend(machine, recipe("Hydra multirun")).err
    assert trained(machine) == [0.01, 0.01, 0.1, 0.1]


def test_hydra_on_several_gpus(machine, recipe):
    pytest.importorskip("hydra")
    machine.environ["ELBOWROOM_SIMULATE"] = "2x8G"
    contend(machine, recipe("Hydra on several GPUs"))
    assert trained(machine) == [0.01, 0.01, 0.1, 0.1]
    assert len(list(machine.work.glob("multirun/*/*/*/.hydra/config.yaml"))) == 4


def test_pytest_xdist(machine, recipe):
    pytest.importorskip("xdist")
    tests = "".join(f"def test_{lr}(): assert train({lr}) == {2 * lr}\n" for lr in range(8))
    (machine.work / "test_model.py").write_text(f"from train import train\n{tests}")
    plugins = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "xdist.plugin"}  # for speed
    assert "8 passed" in contend(machine, recipe("pytest-xdist", env=plugins)).out


def test_a_slurm_allocation_by_its_variables(machine, recipe):
    machine.environ["ELBOWROOM_SIMULATE"] = "4x8G"
    (machine.work / "jobs.txt").write_text("".join(f"python train.py --lr {lr}\n" for lr in range(4)))
    machine.touch("go", "fail-2.0")
    first = {"SLURM_JOB_ID": "71", "CUDA_VISIBLE_DEVICES": "2,3"}
    assert recipe("A Slurm allocation", env=first).end().status == 1
    assert all(job["devices"] in ([2], [3]) for job in machine.status(env=first)["jobs"])
    assert trained(machine) == [0, 1, 3]

    (machine.work / "fail-2.0").unlink()
    second = {"SLURM_JOB_ID": "72", "CUDA_VISIBLE_DEVICES": "0,1"}
    recipe("A Slurm allocation", env=second).succeeds()
    assert trained(machine) == [0, 1, 2, 3]
    reports = [(machine.work / f"report-{number}.html").read_text() for number in (71, 72)]
    assert ["--lr 3" in report for report in reports] == [True, False]


def test_a_container_by_its_process_namespace(machine, recipe):
    isolated = "unshare --map-current-user --pid --fork --mount-proc"
    if machine.shell(f"{isolated} true").end().status:
        pytest.skip("this machine allows no process namespace")
    docker = machine.work / "docker"
    docker.write_text(
        '#!/bin/bash\nuntil [ "$1" = my-image ]; do\n'
        '[ "$1" = --env ] && export "${2/\\/work/$PWD}"; shift; done\n'
        f"""exec {isolated} bash -c '"${{@:1}}"; exit $?' "$@"\n"""
    )
    docker.chmod(0o755)
    machine.environ |= {"PATH": f"{machine.work}:{machine.environ['PATH']}", "_ELBOWROOM_SIM_PIDS": "shifted"}
    (machine.work / "jobs.txt").write_text("".join(f"python train.py --lr {lr}\n" for lr in range(3)))
    machine.touch("go", "fail-2.0")
    assert recipe("A container").end().status == 1
    assert trained(machine) == [0, 1]
    (machine.work / "fail-2.0").unlink()
    recipe("A container").succeeds()
    assert trained(machine) == [0, 1, 2] and (machine.work / ".elbowroom").is_dir()
