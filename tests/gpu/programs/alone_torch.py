"""PyTorch programs that run out of memory with no neighbour. Each waits for a line before it uses the GPU."""

import gc
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import lightning
import torch
from accelerate.utils import find_executable_batch_size

WIDTH = 4096


def network():
    torch.manual_seed(0)
    layers = (each for _ in range(4) for each in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU()))
    return torch.nn.Sequential(*layers)


def server():
    """Returns how many of 12 requests, eight at a time, get the answer that they get one at a time."""
    model = network().cuda()

    class Handler(BaseHTTPRequestHandler):
        @torch.no_grad()
        def do_GET(self):
            rows = torch.full((16384, WIDTH), float(self.path[1:]), device="cuda")
            answer = repr((model(rows) + rows).sum().item())
            self.send_response(200)
            self.end_headers()
            self.wfile.write(answer.encode())

        def log_message(self, *_):
            pass

    listening = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=listening.serve_forever, daemon=True).start()

    def ask(number):
        return urlopen(f"http://127.0.0.1:{listening.server_port}/{number % 4}").read()

    alone = [ask(number) for number in range(4)]
    with ThreadPoolExecutor(8) as clients:
        answers = [clients.submit(ask, number) for number in range(12)]
    return sum(not each.exception() and each.result() == alone[at % 4] for at, each in enumerate(answers))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.batch_size = network(), 128

    def training_step(self, batch, _):
        return self.model(batch[:, None].float().expand(-1, 16 * WIDTH).reshape(-1, WIDTH)).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(1 << 13), self.batch_size, pin_memory=True)


def finders():
    """Returns the batch sizes that Lightning and accelerate choose."""
    module = Module()
    trainer = lightning.Trainer(
        logger=False, enable_checkpointing=False, enable_progress_bar=False, devices=1
    )
    chosen = lightning.pytorch.tuner.Tuner(trainer).scale_batch_size(module, steps_per_trial=2, init_val=128)
    module.cuda()

    @find_executable_batch_size(starting_batch_size=400)
    def train(batch_size):
        module.training_step(torch.ones(batch_size, device="cuda"), 0).backward()
        return batch_size

    return f"{chosen} {train()}"


def spike():
    """Returns the time of a step before a passing spike, and some seconds after it."""
    model, rows = network().cuda(), torch.ones(4096, WIDTH, device="cuda")

    def step_ms(seconds):
        until = time.monotonic() + seconds
        while (began := time.monotonic()) < until:
            model(rows).sum().backward()
            torch.cuda.synchronize()
            took = time.monotonic() - began
        return round(took * 1e3)

    before = step_ms(0.5)
    torch.cuda.empty_cache()
    held = [torch.ones(64 << 20, device="cuda") for _ in range(8)]
    during = step_ms(0.2)
    assert sum(each.mean().item() for each in held) == len(held)
    del held
    return f"{before} {during} {step_ms(2.5)}"


gc.freeze()  # the finders collect garbage after each trial, which is slow among so many modules
print("ready", flush=True)
input()
print("result", globals()[sys.argv[1]](), flush=True)
