"""under_mps.py NAME: trains again and again from one seed until the file `done` is there.

It makes NAME.ready after the first round, and in the end writes the distinct losses of all rounds to NAME.
"""

import sys
from pathlib import Path

import torch

BALLAST_BYTES = 1 << 30


def train():
    torch.manual_seed(0)
    weights = torch.randn(1024, 1024, device="cuda", requires_grad=True)
    for _ in range(50):
        loss = (torch.randn(1024, 1024, device="cuda") @ weights).tanh().square().mean()
        weights.data -= 100 * torch.autograd.grad(loss, weights)[0]
    return loss.item()


ballast = torch.ones(BALLAST_BYTES, dtype=torch.uint8, device="cuda")
losses = {train()}
Path(f"{sys.argv[1]}.ready").touch()
while not Path("done").exists():
    losses.add(train())
assert ballast.all()
Path(sys.argv[1]).write_text(repr(losses))
