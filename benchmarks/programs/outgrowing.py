"""A model that takes steps on request, for overflow.py. Usage: outgrowing.py MODEL

It touches the GPU only once it is asked: `steps SECONDS LEAST_STEPS OFFLOADED_SHARE`. With a share above 0,
it uses the stock remedy. The answer is JSON.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import accelerate
import torch
import torchvision
from transformers import (
    BertConfig,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
)

Step = Callable[[], float]


def training(model: torch.nn.Module, loss_of: Callable[[], torch.Tensor], offloaded_share: float) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> float:
        saving = (
            torch.autograd.graph.save_on_cpu(pin_memory=True) if offloaded_share else contextlib.nullcontext()
        )
        with saving, torch.autocast("cuda", torch.bfloat16):
            loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def of_text(model: torch.nn.Module, batch: int, offloaded_share: float) -> Step:
    tokens = torch.randint(30000, (batch, 512))
    return training(model, lambda: model(tokens, labels=tokens).loss, offloaded_share)


def of_images(model: torch.nn.Module, batch: int, offloaded_share: float) -> Step:
    images = torch.rand(batch, 3, 224, 224)
    return training(model, lambda: (model(images).float() - 1).square().mean(), offloaded_share)


def llama(offloaded_share: float) -> Step:
    """One token of a model with 3 billion parameters."""
    torch.set_default_dtype(torch.bfloat16)
    config = LlamaConfig(
        hidden_size=3072, intermediate_size=8192, num_hidden_layers=28, num_attention_heads=24
    )
    model, token = LlamaForCausalLM(config).eval(), torch.randint(30000, (1, 1))
    if offloaded_share:
        layers = model.model.layers
        sizes = [sum(each.numel() for each in part.parameters()) for part in (model, layers[0])]
        kept = len(layers) - round(offloaded_share * sizes[0] / sizes[1])
        places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0)
        places |= {f"model.layers.{number}": 0 if number < kept else "cpu" for number in range(len(layers))}
        model = accelerate.dispatch_model(model.cpu(), places)
    return torch.no_grad()(lambda: model(token).logits.float().sum().item())


MODELS: dict[str, Callable[[float], Step]] = {
    "gpt2": lambda share: of_text(GPT2LMHeadModel(GPT2Config(n_embd=1024, n_layer=24, n_head=16)), 8, share),
    "resnet": lambda share: of_images(torchvision.models.resnet50(), 192, share),
    "llama": llama,
    "bert": lambda share: of_text(BertForMaskedLM(BertConfig()), 32, share),
    "vit": lambda share: of_images(torchvision.models.vit_b_16(), 128, share),
}


def main() -> None:
    print("ready", flush=True)
    _, seconds, least_steps, offloaded_share = input().split()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    with torch.device("cuda"):
        step = MODELS[sys.argv[1]](float(offloaded_share))
    results, times = [], []
    while sum(times[1:]) < float(seconds) or len(times) < int(least_steps):
        began = time.perf_counter()
        results.append(step())
        times.append(time.perf_counter() - began)
    sizes = {"live_bytes": torch.cuda.max_memory_allocated(), "reserved_bytes": torch.cuda.memory_reserved()}
    print("steps", json.dumps({"results": results, "times": times, **sizes}), flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    main()
