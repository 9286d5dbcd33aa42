"""A node's supervisor waits for background work, and not for an idle daemon."""

from support.harness import held_until, until


def test_a_line_lasts_as_long_as_its_background_work(cluster, desk):
    (desk.work / "launch.sh").write_text(f"sleep 600 &\nnohup sh -c '{held_until('go')}; touch done' &\n")
    batch = desk.batch(["sh launch.sh", "wait", "test -e done"], "--ray", cluster.address)
    until(lambda: "goes on in" in batch.err, batch.__repr__)
    desk.touch("go")
    assert "2 finished" in batch.succeeds().err
    desk.job(2, "finished", "left running, as idle, 1 background process: sleep")
