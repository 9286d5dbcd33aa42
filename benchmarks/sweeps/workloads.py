"""The jobs. Each is sized to fit alone in 24 GiB, and each workload but `long` not to fit all at once."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path
from typing import NamedTuple

TRAIN = Path(__file__).resolve().parents[1] / "train.py"
CAPACITY_GIB = 24


class Training(NamedTuple):
    model: str
    batch: int
    steps: int
    eval_batch: int
    seed: int = 0
    small_steps: int = 0
    side: int = 0  # of the images, unless they have the usual size

    @property
    def name(self) -> str:
        return f"{self.model}-b{self.batch}" + (f"-s{self.seed}" if self.seed else "")

    @property
    def arguments(self) -> str:
        sizes = f"--batch {self.batch} --steps {self.steps} --eval-batch {self.eval_batch}"
        sizes += f" --small-steps {self.small_steps}" if self.small_steps else ""
        sizes += f" --side {self.side}" if self.side else ""
        return f"{self.model} {sizes}" + (f" --seed {self.seed}" if self.seed else "")

    def result_path(self, folder: Path) -> Path:
        return folder / f"{self.name}.json"

    def command(self, folder: Path) -> str:
        words = [sys.executable, TRAIN, *self.arguments.split(), "--result", self.result_path(folder)]
        return shlex.join(map(str, words))


# Sized for 1.5 to 2 GiB each, with batches too small to keep the GPU busy, and no late peak.
SMALL = tuple(
    Training(model, batch, 100, batch, seed)
    for seed in range(1, 5)
    for model, batch in (
        ("resnet18", 32),
        ("mobilenet_v3_small", 32),
        ("shufflenet_v2_x1_0", 32),
        ("squeezenet1_1", 32),
        ("transformer", 8),
    )
)

# A sweep over seeds on images of CIFAR's size. Each is sized for over 20 s alone, and its launches bound it.
LONG = tuple(
    Training(model, 128, steps, 128, seed, side=32)
    for seed in range(1, 5)
    for model, steps in (("resnet18", 3200), ("mobilenet_v3_small", 1600), ("shufflenet_v2_x1_0", 1400))
)

# Sized to hold 2 to 7 GiB while training, and up to about 16 GiB in the evaluation, cache included.
MIXED = (
    Training("resnet18", 64, 135, 192),
    Training("resnet50", 48, 80, 512),
    Training("mobilenet_v2", 48, 85, 320),
    Training("transformer", 48, 135, 1024),
    Training("resnet34", 96, 100, 1024),
    Training("densenet121", 32, 45, 320),
    Training("efficientnet_b0", 32, 80, 256),
    Training("resnet101", 40, 75, 448),
    Training("vgg11", 48, 65, 256),
    Training("resnet18", 192, 105, 1280),
    Training("transformer", 24, 145, 384),
    Training("convnext_tiny", 32, 75, 512),
)

# Sized for about 7 GiB each, with batches that keep the GPU busy: sharing it can only hide their start-up.
SATURATING = (
    Training("resnet50", 64, 130, 64),
    Training("transformer", 96, 170, 96),
    Training("resnet18", 192, 140, 192),
    Training("vgg11", 48, 280, 48),
    Training("resnet34", 128, 130, 128),
    Training("convnext_tiny", 48, 120, 48),
)

# Progressive resizing: two thirds of the steps on small inputs, sized for 3 to 5 GiB. The rest take most
# of the time, and are sized for 9 to 15 GiB, so that some pairs of peaks fit together and no three do.
COLLIDING = tuple(
    Training(model, batch, steps, batch, small_steps=2 * steps)
    for model, batch, steps in (
        ("resnet50", 128, 45),
        ("transformer", 160, 70),
        ("resnet34", 192, 55),
        ("convnext_tiny", 96, 40),
        ("densenet121", 64, 45),
        ("resnet18", 256, 70),
    )
)

WORKLOADS = {"small": SMALL, "long": LONG, "mixed": MIXED, "saturating": SATURATING, "colliding": COLLIDING}
# No job of the workload takes more.
LARGEST_PEAK_GIB = {"small": 3, "long": 2, "mixed": 18, "saturating": 10, "colliding": 18}
