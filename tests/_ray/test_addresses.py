"""What `--ray` does with each kind of address, and with no Ray."""

import contextlib
import ipaddress
import socket
import sys

import psutil
import pytest
from support.harness import acting, held_until, until

pytest.importorskip("ray")

WITHOUT_RAY = "import sys; sys.modules['ray'] = None; "


@pytest.fixture
def port():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        yield ours


def batch_at(machine, port):
    return machine.batch(["touch ran"], "--ray", f"127.0.0.1:{port.getsockname()[1]}")


def test_a_closed_port_is_refused(machine, port):
    batch_at(machine, port).is_refused("no Ray cluster at 127.0.0.1:", "Connection refused", "ray start")
    assert not machine.governors() and not (machine.work / "ran").exists()


def test_a_silent_port_is_refused(machine, port):
    port.listen()
    batch_at(machine, port).is_refused("no Ray cluster at 127.0.0.1:", "no answer in 4 s")


def test_another_kind_of_server_is_refused(machine, port):
    port.listen()
    batch = batch_at(machine, port)
    with port.accept()[0] as connection:
        connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        batch.is_refused("something else answers there")


@pytest.mark.parametrize("address", ["", "127.0.0.1", "127.0.0.1:99999", "ray://127.0.0.1:1"])
def test_a_malformed_address_is_refused(machine, address):
    machine.batch(["true"], "--ray", address).is_refused("is not a Ray address", "HOST:PORT")


def test_the_missing_extra_is_named(machine):
    (machine.work / "jobs.txt").write_text("true\n")
    command = WITHOUT_RAY + "from elbowroom._cli import main; main()"
    machine.spawn(sys.executable, "-c", command, "batch", "--ray", "local", "jobs.txt").is_refused(
        "elbowroom[ray]"
    )
    assert (
        "elbowroom[ray]"
        in machine.spawn(sys.executable, "-c", WITHOUT_RAY + "import elbowroom.ray").end().err
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("[devices=0] true", "leave out --devices"),
        ("CUDA_VISIBLE_DEVICES=0 python train.py", "take CUDA_VISIBLE_DEVICES out"),
        ("[gpus=2] true", "--max-gpus is 1"),
    ],
)
def test_a_line_that_cannot_suit_a_cluster_is_refused_before_ray_starts(machine, line, words):
    machine.batch(["true", line], "--ray", "local", "--max-gpus", "1").is_refused("jobs.txt:2", words)


def test_local_is_a_private_ray_that_leaves_nothing(machine):
    machine.environ["ELBOWROOM_SIMULATE"] = "2x8G"
    batch = machine.elbowroom("batch", "--ray", "local", "--alone", "--vram", "1G", "-")
    batch.tell(*(f"{acting('need:6000')} && {held_until(name)}" for name in "ab"))
    machine.has("a.began", "b.began")

    listeners, commands = [], []
    for process in machine.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            listeners += [each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"]
            commands.append(" ".join(process.cmdline()[:3]))
    assert listeners and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listeners)
    assert not any("dashboard.py" in command or "DashboardHead" in command for command in commands)

    batch.tell("[gpus=2] true")
    machine.touch("a", "b")
    assert "3 finished" in batch.succeeds().err and "on simulated GPUs 0,1 of" in batch.err
    assert "on simulated GPU 0 of" in batch.err and "on simulated GPU 1 of" in batch.err
    until(lambda: not machine.leftovers(), machine.leftovers)
    assert "All 3 jobs finished" in machine.elbowroom("report", "--output", "-").succeeds().out
