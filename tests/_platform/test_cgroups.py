"""Limits on memory and CPU, read from folders laid out as the kernel has them."""

from elbowroom._platform.cgroup import Limits

GIB = 1 << 30


def limits(root, groups, mounts, files):
    """`mounts` has each one's root within its hierarchy, folder, kind and options."""
    lines = [
        f"1 0 0:1 {top} {root / folder} rw - {kind} none {options}" for top, folder, kind, options in mounts
    ]
    for name, text in {"cgroup": groups, "mountinfo": "\n".join(lines), **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return Limits(root)


def test_version_2_takes_every_ancestors_limit_and_counts_cached_files_as_available(tmp_path):
    files = {
        "fs/slurm/memory.max": 8 * GIB,
        "fs/slurm/memory.current": 7 * GIB,
        "fs/slurm/cpu.max": "250000 100000",
        "fs/slurm/cpu.stat": "usage_usec 3000000",
        "fs/slurm/job/memory.max": "max",
        "fs/slurm/job/memory.high": 6 * GIB,
        "fs/slurm/job/memory.current": 5 * GIB,
        "fs/slurm/job/memory.stat": f"anon {3 * GIB}\nactive_file {GIB}\ninactive_file {GIB}",
        "fs/slurm/job/cpu.max": "max 100000",
    }
    found = limits(tmp_path, "0::/slurm/job", [("/", "fs", "cgroup2", "rw")], files)
    assert list(found.memory()) == [(6 * GIB, 3 * GIB), (8 * GIB, GIB)]
    assert (found.cores, found.cpu_seconds()) == (2.5, 3.0)


def test_version_1_in_a_container_whose_mounts_begin_at_its_own_group(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 4 * GIB,
        "memory/memory.usage_in_bytes": 3 * GIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
        "cpu/cpu.cfs_quota_us": 50000,
        "cpu/cpu.cfs_period_us": 100000,
        "cpu/cpuacct.usage": 2_000_000_000,
    }
    mounts = [
        ("/docker/a", "memory", "cgroup", "rw,memory"),
        ("/docker/a", "cpu", "cgroup", "rw,cpu,cpuacct"),
    ]
    found = limits(tmp_path, "5:memory:/docker/a\n3:cpu,cpuacct:/docker/a", mounts, files)
    assert (list(found.memory()), found.cores, found.cpu_seconds()) == ([(4 * GIB, 2 * GIB)], 0.5, 2.0)


def test_the_ways_of_saying_that_there_is_no_limit(tmp_path):
    files = {
        "fs/memory.limit_in_bytes": 9223372036854771712,
        "fs/cpu.cfs_quota_us": -1,
        "fs/cpu.cfs_period_us": 100000,
    }
    unlimited = limits(tmp_path, "2:memory,cpu:/", [("/", "fs", "cgroup", "rw,memory,cpu")], files)
    for found in (unlimited, Limits(tmp_path / "no proc")):
        assert (list(found.memory()), found.cores, found.cpu_seconds()) == ([], None, None)
