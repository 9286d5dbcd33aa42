"""A deterministic training with DataLoader workers and pinned batches. It prints each step's loss exactly.

Its first argument is a seed. It trains until stdin closes, or for as many steps as its second argument says.
"""

import os
import select
import sys

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(int(sys.argv[1]))
torch.use_deterministic_algorithms(True)
data = TensorDataset(torch.randn(4096, 3, 32, 32), torch.randn(4096, 10))
loader = DataLoader(data, 128, shuffle=True, num_workers=2, pin_memory=True, persistent_workers=True)
layers = (
    nn.Conv2d(3, 32, 3),
    nn.BatchNorm2d(32),
    nn.ReLU(),
    nn.Dropout(),
    nn.Flatten(),
    nn.Linear(32 * 900, 10),
)
model = nn.Sequential(*layers).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
steps, losses = int(sys.argv[2]) if sys.argv[2:] else None, []

while True:
    for images, targets in loader:
        loss = nn.functional.mse_loss(model(images.cuda(non_blocking=True)), targets.cuda(non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item().hex())
        if len(losses) == 1:
            print("training", flush=True)
        if len(losses) == steps or (not steps and select.select([sys.stdin], [], [], 0)[0]):
            print("losses", *losses, flush=True)
            sys.exit()
