"""A notebook's kernel, for the screenshots: it needs a rescue, then sits on its data. Each line is a cell.

It speaks as tests/_jobs/programs/actor.py does, which takes its place on the simulated GPU.
"""

import sys
import time

import torch

# isort: split
import cupy  # after PyTorch, which needs its own copies of the CUDA libraries

MIB = 1 << 20


def main() -> None:
    mebibytes = int(sys.argv[1])
    weights = torch.randn(2048, 2048, device="cuda")
    torch.empty(torch.cuda.mem_get_info()[0] - 4096 * MIB, dtype=torch.uint8, device="cuda")  # stays cached
    time.sleep(2)
    data = cupy.zeros(mebibytes * MIB, dtype=cupy.uint8)
    print("took", mebibytes, flush=True)
    for _ in sys.stdin:
        (weights @ weights).sum().item()
    if data[:16].get().any():
        sys.exit("its data has changed")
    time.sleep(1.5)  # for its return to show in the report


if __name__ == "__main__":
    main()
