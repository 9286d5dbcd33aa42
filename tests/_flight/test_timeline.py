"""The timeline: what the governor writes in it, its bound, and the reading of a damaged one."""

import random
from pathlib import Path

from support.harness import AT_ONCE, CONTEXT_BYTES, GIB, MIB, until

from elbowroom._flight import timeline, writer
from elbowroom._flight.timeline import Began, Change, Neighbours, Rescue, Sample, Xid

WEEK_SECONDS = 7 * 86400


def read(machine, job):
    return timeline.read(machine.places.flight(job))


def sample(at, own_bytes, foreign_bytes=0):
    return Sample(float(at), "GPU-" + "a" * 36, 0, own_bytes, 0, foreign_bytes, 80 * GIB)


def test_it_has_who_held_what_and_why_the_job_waited(machine):
    foreigner = machine.foreigner("need:3000", "-").prints("took")
    machine.holder(1000)
    job = machine.holder(2000)
    job.tell("need:3000").says("is waiting for")
    foreigner.succeeds()
    job.prints("took 3000").succeeds()

    found = read(machine, 2)
    figures = [each[3:] for each in found.samples]
    assert (*(held * MIB + CONTEXT_BYTES for held in (2000, 1000, 3000)), 8 * GIB) in figures
    assert max(each.own_bytes for each in found.samples) == 5000 * MIB + CONTEXT_BYTES
    assert [each.state for each in found.changes] == ["running", "blocked", "running"]
    assert "2.9 GiB" in found.changes[1].reason
    assert found.of(Neighbours)[0].text.startswith(
        f"pid {foreigner.pid} (not started through elbowroom), job 1"
    )
    assert found.began.at <= found.changes[0].at <= found.changes[-1].at <= found.ended.at
    assert found.began.boot == found.ended.boot == Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def test_a_peak_between_two_looks_is_kept(machine):
    machine.actor("need:100", "need:4000", "free").succeeds()
    assert max(each.own_bytes for each in read(machine, 1).samples) == 4100 * MIB + CONTEXT_BYTES


def test_a_rescue_is_kept_with_its_line(machine):
    machine.actor("cache:6000", "need:4000").succeeds()
    (rescue,) = read(machine, 1).rescues
    assert (rescue.library, rescue.place.split(":")[0], rescue.bytes) == ("CUDA", "actor.py", 6000 * MIB)


def test_parking_is_kept(machine):
    job = machine.holder(100)
    machine.elbowroom("park", "1").succeeds()
    machine.job(1, "parked")
    machine.elbowroom("unpark", "1").succeeds()
    job.succeeds()
    assert [each.state for each in read(machine, 1).changes] == ["running", "parked", "running"]


def test_it_can_be_read_while_the_job_runs(machine):
    machine.holder(100)
    until(lambda: [each.own_bytes for each in read(machine, 1).samples][-1:] == [100 * MIB + CONTEXT_BYTES])
    assert read(machine, 1).ended is None


def test_a_job_runs_although_its_record_cannot_be_written(machine):
    machine.places.create()
    flights = Path(machine.places.flight(1)).parent
    flights.mkdir(exist_ok=True)
    (flights / "1").mkdir()
    (flights / "1" / timeline.FILE).symlink_to("/dev/full")
    (flights / "2").touch()
    machine.actor("need:100").succeeds()
    machine.run(*AT_ONCE, "true").succeeds()
    assert read(machine, 2).entries == []


def test_a_week_is_thinned_keeping_its_start_its_peaks_and_its_end(tmp_path):
    chance, folder, pen = random.Random(1), str(tmp_path), writer.Writer()
    pen.begin(folder, Began(0.0, 0.0, "boot"))
    peaks = {86400: sample(86400, 70 * GIB), 300000: sample(300000, GIB, 60 * GIB)}
    for start in range(0, WEEK_SECONDS, 2400):
        times = range(start, start + 2400, 40)
        entries = [
            peaks.get(at) or sample(at, chance.randrange(9 * GIB), chance.randrange(GIB)) for at in times
        ]
        entries += [Rescue(start + 2399.0, "cuBLAS", "a.py:1", GIB), Change(start + 2399.0, "blocked", "x")]
        pen.append(folder, [*entries, *[Xid(start + 2399.0, 0, 63)] * (start == 4800)])
        assert (tmp_path / timeline.FILE).stat().st_size <= writer.MOST_BYTES

    found = timeline.read(folder)
    assert found.began and found.samples[0].at == 0
    assert set(peaks.values()) <= set(found.samples)
    assert found.samples[-60:] == entries[:60]
    assert sum(rescue.times for rescue in found.rescues) == WEEK_SECONDS // 2400
    assert [each.code for each in found.of(Xid)] == [63]
    assert {int(each.at // 21600) for each in found.samples} == set(range(28))


def test_the_record_of_another_job_with_the_same_number_is_replaced(tmp_path):
    folder, pen = str(tmp_path / "7"), writer.Writer()
    pen.begin(folder, Began(1.0, 1.0, "first boot"))
    pen.append(folder, [sample(2, GIB)])
    pen.begin(folder, Began(3.0, 1.0, "second boot"))
    assert timeline.read(folder).entries == [Began(1.0, 1.0, "first boot"), sample(2, GIB)]
    pen.begin(folder, Began(5.0, 4.0, "second boot"))
    assert timeline.read(folder).entries == [Began(5.0, 4.0, "second boot")]


def test_damage_costs_only_the_lines_that_it_touches(tmp_path):
    chance, path = random.Random(2), tmp_path / timeline.FILE
    entries = [sample(at, at) for at in range(20)]
    whole = timeline.encode(entries)
    for _ in range(200):
        cut = chance.randrange(len(whole))
        path.write_bytes(whole[:cut] + b"\0" * chance.randrange(3) + timeline.encode(entries[:1]))
        found = timeline.read(str(tmp_path)).samples
        assert found == [*entries[: len(found) - 1], entries[0]] and len(found) >= whole.count(b"\n", 0, cut)
    strange = ["7", "{}", "[]", "[[]]", '["sample"]', '["later",1.0]', '["xid",NaN,0,1]', '["xid",1.0,"0",1]']
    path.write_text("\n".join([*strange, '["xid",1.0,0,79,"a later field"]']))
    assert timeline.read(str(tmp_path)).entries == [Xid(1.0, 0, 79)]
    assert timeline.read(str(tmp_path / "missing")).samples == []
