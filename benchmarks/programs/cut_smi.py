"""Answers gpusched's two `nvidia-smi` queries from NVML, as if the GPU were as small as ballast makes it.

Shown the ballast, gpusched would keep a further tenth of it free in case it grew: half of the room, on a
141 GB GPU. It would also wait for ever with a job that fits the whole GPU but not the room.

Usage: cut_smi.py INDEX CAPACITY_MIB BALLAST_PID QUERY [FORMAT]
"""

import sys

import pynvml


def main() -> None:
    index, capacity_mib, ballast_pid = map(int, sys.argv[1:4])
    pynvml.nvmlInit()
    gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
    uuid = pynvml.nvmlDeviceGetUUID(gpu)
    match sys.argv[4]:
        case "--query-gpu=index,uuid,memory.total,memory.used,utilization.gpu":
            used_mib = max(0, capacity_mib - (pynvml.nvmlDeviceGetMemoryInfo(gpu).free >> 20))
            print(index, uuid, capacity_mib, used_mib, "[N/A]", sep=", ")  # it does not pack by utilisation
        case "--query-compute-apps=gpu_uuid,pid,used_memory":
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
                if process.pid != ballast_pid:
                    print(uuid, process.pid, (process.usedGpuMemory or 0) >> 20, sep=", ")
        case query:
            sys.exit(f"unknown query: {query}")


if __name__ == "__main__":
    main()
