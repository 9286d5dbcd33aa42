"""An ordinary PyTorch training on seeded synthetic data, ending in an evaluation on one large batch.

With --small-steps it resizes progressively: it first trains on smaller images, or shorter sequences.
"""

from __future__ import annotations

import argparse
import json
import os
import time
from pathlib import Path

import psutil
import torch
import torchvision
from torch import Tensor, nn

CLASSES = 100
IMAGE_SIDE, SMALL_IMAGE_SIDE = 224, 128
VOCABULARY = 4096
SEQUENCE, SMALL_SEQUENCE = 256, 96
WIDTH = 512


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(SEQUENCE, WIDTH))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, batch_first=True) for _ in range(6))
        )
        self.head = nn.Linear(WIDTH, CLASSES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(tokens) + self.positions[: tokens.shape[1]]).mean(dim=1))


def make_model(name: str) -> nn.Module:
    if name == "transformer":
        return Transformer()
    return torchvision.models.get_model(name, weights=None, num_classes=CLASSES)


def make_repeatable(name: str) -> None:
    """Results are compared bit for bit."""
    torch.backends.cudnn.deterministic = True
    # Attention's backward pass adds in no fixed order outside the strict mode, which refuses VGG's pooling.
    if name == "transformer":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False


def batch_loss(model: nn.Module, size: int, side: int, device: str, *, is_small: bool = False) -> Tensor:
    """The loss on a fresh batch of noise that leans towards its label, so that it can be learned."""
    labels = torch.randint(CLASSES, (size,), device=device)
    if isinstance(model, Transformer):
        inputs = torch.randint(VOCABULARY, (size, SMALL_SEQUENCE if is_small else SEQUENCE), device=device)
        inputs[:, ::32] = labels[:, None]
    else:
        side = SMALL_IMAGE_SIDE if is_small else side
        inputs = torch.randn(size, 3, side, side, device=device)
        inputs += (labels / CLASSES - 0.5).view(-1, 1, 1, 1)
    return nn.functional.cross_entropy(model(inputs), labels)


def train(model: nn.Module, batch: int, side: int, small_steps: int, steps: int, device: str) -> int:
    """Returns what PyTorch held during the first kind of steps."""
    optimizer, usual_bytes = torch.optim.AdamW(model.parameters(), lr=1e-4), 0
    for step in range(small_steps + steps):
        loss = batch_loss(model, batch, side, device, is_small=step < small_steps)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if step + 1 == (small_steps or steps):
            usual_bytes = torch.cuda.max_memory_reserved()
    return usual_bytes


@torch.no_grad()
def evaluate(model: nn.Module, batch: int, side: int, device: str) -> float:
    return batch_loss(model.eval(), batch, side, device).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a torchvision classifier, or 'transformer'")
    parser.add_argument("--batch", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--small-steps", type=int, default=0, help="on small inputs, before the others")
    parser.add_argument("--eval-batch", type=int, required=True)
    parser.add_argument("--side", type=int, default=IMAGE_SIDE, help="of the images, in pixels")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--result", type=Path, required=True, help="JSON; its times are CLOCK_BOOTTIME")
    parser.add_argument("--device", default="cuda")
    options = parser.parse_args()

    result = {"pid": os.getpid(), "started_s": psutil.Process().create_time() - psutil.boot_time()}

    def record(**facts: float) -> None:
        result.update(facts)
        options.result.write_text(json.dumps(result))

    record(imported_s=time.clock_gettime(time.CLOCK_BOOTTIME))
    print(f"training {options.result.stem}", flush=True)
    torch.manual_seed(options.seed)
    torch.set_float32_matmul_precision("high")
    make_repeatable(options.model)
    model = make_model(options.model).to(options.device)
    held = train(model, options.batch, options.side, options.small_steps, options.steps, options.device)
    record(training_bytes=held)
    loss = evaluate(model, options.eval_batch, options.side, options.device)
    ended_s = time.clock_gettime(time.CLOCK_BOOTTIME)
    record(loss=loss, pool_bytes=torch.cuda.max_memory_reserved(), ended_s=ended_s)
    print(f"final loss {loss:.4f}")


if __name__ == "__main__":
    main()
