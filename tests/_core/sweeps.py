"""Trainings of one program that hold a little for long, and a lot for a moment at the end."""

from _core.programs import CONTEXT, compute, drop, take, work

from elbowroom._base.sizes import GIB, MIB

GPU_BYTES = 24 * GIB


def training(rng):
    """It holds 2 to 7 GiB while it trains, and its evaluation needs up to 12 GiB besides that cache."""
    weights = rng.randint(100, 700) * MIB
    activations = (rng.uniform(2, 7) * GIB - weights) / 3
    one_step = [take(activations), work(0.25), take(activations), take(activations), work(0.25), drop(3)]
    layer = rng.uniform(0.3, 3.5) * GIB
    evaluation = [take(layer / 5), take(layer), work(0.25), take(layer * 1.2), drop(), take(layer), work(0.5)]
    steps = rng.randint(8, 16)
    return [compute(5), CONTEXT, take(weights), *[*one_step, work(0.25)] * steps, *evaluation]


def seconds_alone(script):
    return sum(step[1] for step in script if step[0] in ("work", "compute"))


def run_sweep(machine, scripts, batch):
    """Returns the runs, and their time as a share of one after another."""
    began = machine.now
    runs = [
        machine.submit(script, command=f"train {index}", family="train", batch=batch)
        for index, script in enumerate(scripts)
    ]
    machine.finish()
    return runs, (machine.now - began) / sum(map(seconds_alone, scripts))
