"""Two trials, which report to Tune as ever."""

import json
import os

import gpu_work
import ray
from ray import tune

import elbowroom.ray


def train(config):
    gpu_work.take(3000)
    tune.report({"loss": 1 / config["rate"]})


ray.init(runtime_env={"env_vars": {"PYTHONPATH": os.path.dirname(__file__)}})
results = tune.Tuner(
    elbowroom.ray.with_resources(train, {"cpu": 1, "gpu": 1}),
    param_space={"rate": tune.grid_search([1, 2])},
    run_config=tune.RunConfig(storage_path=os.path.abspath("results"), verbose=0),
).fit()
with open("seen.json", "w") as file:
    json.dump(sorted(result.metrics["loss"] for result in results), file)
