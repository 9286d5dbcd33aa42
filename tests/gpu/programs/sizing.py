"""Answers each line with the free bytes by PyTorch and by NVML. `take BYTES` allocates first.

`smi` answers with the free bytes by nvidia-smi, and `monitor` with those by a process that has only NVML.
`watch` reads on until the next line comes, and answers that with the least and the most that it saw.
"""

import os
import select
import subprocess
import sys

import pynvml

GPU = os.environ.get("CUDA_VISIBLE_DEVICES", "0")


def by_nvml():
    pynvml.nvmlInit()
    handle = (
        pynvml.nvmlDeviceGetHandleByIndex(int(GPU))
        if GPU.isdigit()
        else pynvml.nvmlDeviceGetHandleByUUID(GPU)
    )
    return pynvml.nvmlDeviceGetMemoryInfo(handle).free


def main():
    import torch

    def both():
        return torch.cuda.mem_get_info()[0], by_nvml()

    held = [torch.empty(1, device="cuda")]
    print("ready", flush=True)
    for line in iter(sys.stdin.readline, ""):
        match line.split():
            case ["take", size]:
                held.append(torch.empty(int(size), dtype=torch.uint8, device="cuda"))
                answer = both()
            case ["smi"]:
                query = ["--query-gpu=memory.free", "--format=csv,noheader,nounits"]
                command = ["nvidia-smi", "-i", GPU, *query]
                answer = [int(subprocess.check_output(command)) << 20]
            case ["monitor"]:
                answer = [int(subprocess.check_output([sys.executable, __file__, "monitor"]))]
            case ["watch"]:
                seen = set(both())
                print("watch", flush=True)
                while not select.select([sys.stdin], [], [], 0.002)[0]:
                    seen.update(both())
                line, answer = sys.stdin.readline(), (min(seen), max(seen))
            case _:
                answer = both()
        print(line.split()[0], *answer, flush=True)


if __name__ == "__main__":
    print(by_nvml()) if sys.argv[1:] else main()
