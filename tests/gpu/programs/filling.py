"""filling.py CASE: says `ready`, awaits a line, and fills the GPU from the line marked with its name."""

import contextlib
import sys

STEPS = 12  # that it takes before anything goes wrong


def ready():
    print("ready -", flush=True)
    input()


def start_torch():
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = torch.nn.Linear(16, 4096), torch.nn.Linear(4096, 16)

        def forward(self, inputs):
            hidden = self.body(inputs).relu()  # holds: validation scoring
            return self.head(hidden)

    model = Model().cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step(inputs):
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()

    step(torch.ones(8, 16, device="cuda"))
    rows = torch.cuda.mem_get_info()[1] // 64 // (4 * 4096)  # a hidden layer takes 1/64 of the GPU
    ready()
    inputs = torch.ones(rows, 16, device="cuda")
    for _ in range(STEPS):
        step(inputs)
    return torch, model, step, inputs


def validation():
    def validate():
        total = 0
        while True:
            total += model(inputs).sum()

    _, model, _, inputs = start_torch()
    validate()


def scoring():
    _, model, _, inputs = start_torch()
    model.eval()
    outputs = []
    while True:
        outputs.append(model(inputs))


def kept_features():
    _, model, step, inputs = start_torch()
    history = []
    while True:
        step(inputs)
        features = model.body(inputs)  # holds: kept_features
        history.append(features.detach())


def broadcast():
    torch, *_ = start_torch()
    points = torch.ones(int((0.6 * torch.cuda.mem_get_info()[1] / 4) ** 0.5), device="cuda")
    differences = points[:, None] - points[None, :]  # holds: broadcast
    return differences.square()


def training():
    """Nothing goes wrong. It is asked between the backward pass and the next step."""
    import torch

    layers = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(12)))
    model = layers.cuda()  # holds: weights
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = model(torch.ones(512, 4096, device="cuda")).sum()
        loss.backward()  # holds: gradients
        optimizer.step()  # holds: moments
    with contextlib.suppress(EOFError):
        ready()


def start_cupy():
    import cupy

    warm = cupy.ones(8, "f")
    (warm * 2 + 1, warm[:, None] - warm[None, :], cupy.square(warm[:, None] - warm[None, :]))
    total_bytes = cupy.cuda.runtime.memGetInfo()[1]
    ready()
    field = cupy.ones(total_bytes // 64 // 4, "f")
    for _ in range(STEPS):
        field = field * 2 + 1
    return cupy, field, total_bytes


def cupy_frames():
    """The pool grows at the line of the temporary, whose block the next frame then takes."""
    _, field, _ = start_cupy()
    frames = []
    while True:
        frames.append(field * 2)  # holds: cupy_frames
        (field * 2 + 1).fill(0)


def cupy_distances():
    cupy, _, total_bytes = start_cupy()
    points = cupy.ones(int((0.6 * total_bytes / 4) ** 0.5), "f")
    differences = points[:, None] - points[None, :]  # holds: cupy_distances
    return cupy.square(differences)


globals()[sys.argv[1]]()
