"""Running out of memory: the GPU's, the host's, and /dev/shm."""

from __future__ import annotations

from elbowroom._base import oom_messages as oom
from elbowroom._diagnose.causes import Cause
from elbowroom._diagnose.patterns.model import AFTER_CUDA, Weight, patterns

_PINNING = (
    r"mallochost|hostalloc|allochost|hostregister|pinned(?:host)?memory|pinned_?buffer|pagelocked"
    r"|cachinghostallocator|pin_memory\(|inpin_memory|pinmemorythread"
)
_PINNED = "The call that failed allocates pinned host memory."
_NO_MEMORY = (
    "out of memory",
    "not enough memory",
    "insufficient memory",
    "memory allocation failed",
    "failed to allocate memory",
    "unable to allocate memory",
    "could not allocate memory",
    "failed to allocate buffer",
    "failed to allocate compute buffers",
    "unable to allocate backend buffer",
)
_OVER_THE_LIMIT = ("exceeded memory limit", "exceeded virtual memory limit")
_OTHERS = ("other processes", "another process")
_NOT_NAMED = r"(?!(?:on|in|for)(?:the)?(?:host|cpu|/dev/shm))"
_GPU_PROGRAM = (
    r"cuda|gpu|vram|nvidia|nvrm|llama|ggml|tensorrt|\[trt\]|tactic|accelerator|\.cu[h:(]|optix|xla|nvenc"
    r"|encodesession|batch_?size|lowerresolution"
)
_WHOSE = "The message does not say whether the memory was the GPU's or the host's."
_SHM = (
    r"/dev/shm|/torch_\d|shm_?open|sharedmemory|shared_memory|nccl-|shm\.(?:h|cc)|semlock"
    r"|unabletoresizefile|/psm_|ncclwarn"
)

_HOST = [
    *patterns(
        Cause.HOST_MEMORY, Weight.STATED, *oom.CUDA.phrases, says=_PINNED, before=rf"(?:{_PINNING}).{{0,130}}"
    ),
    *patterns(
        Cause.HOST_MEMORY,
        Weight.STATED,
        *oom.CUDA.phrases,
        says=_PINNED,
        after=r".{0,130}(?:mallochost|hostalloc|allochost|hostregister|cachinghostallocator)",
    ),
    *patterns(
        Cause.HOST_MEMORY,
        Weight.STATED,
        *oom.CUDA.phrases,
        says=_PINNED,
        before=r"runtime\.hostalloc.{0,230}",
    ),
    *patterns(Cause.HOST_MEMORY, Weight.STATED, "failed to alloc", after=r"\d+bytesonhost", says=_PINNED),
    *patterns(
        Cause.HOST_MEMORY,
        Weight.STATED,
        "out of memory: Kill process",
        "out of memory: Killed process",
        "memory cgroup out of memory",
        "invoked oom-killer",
        "oom-kill:constraint",
        "oom_reaper: reaped process",
        "killed by the OOM killer",
        "failed with result 'oom-kill'",
        says="The kernel's OOM killer ended it.",
    ),
    # Java's bindings raise its error for the GPU's memory too.
    *patterns(
        Cause.CAPACITY, Weight.LIKELY, "java.lang.OutOfMemoryError", after=r".{0,120}(?:device|gpu|cuda|rmm)"
    ),
    *patterns(Cause.HOST_MEMORY, Weight.STATED, "killed process", after=r"\d+.{0,60}total-vm"),
    *patterns(Cause.HOST_MEMORY, Weight.STATED, "OOMKilled", after=r"(?![\"':=]{0,3}false)"),
    *patterns(Cause.HOST_MEMORY, Weight.STATED, "due to memory pressure for", "systemd-oomd killed"),
    *patterns(
        Cause.HOST_MEMORY,
        Weight.STATED,
        "oom-kill event",
        "cgroup out-of-memory handler",
        "exceeded job memory limit",
        "exceeded step memory limit",
        "TERM_MEMLIMIT: job killed",
        "job killed: mem",
        "job killed: vmem",
        "killed by YARN for exceeding",
        "beyond physical memory limits",
        "the node was low on resource: memory",
        says="The job went over the RAM that its scheduler allows it.",
    ),
    *patterns(Cause.HOST_MEMORY, Weight.STATED, *_OVER_THE_LIMIT, before=r"(?:job|step)[\d.]+"),
    *patterns(
        Cause.HOST_MEMORY, Weight.STATED, "out of memory", before=r"tasks?[\d,-]+:|state[:=]|srun:error:"
    ),
    *patterns(Cause.HOST_MEMORY, Weight.STATED, *oom.HOST.phrases, *oom.HOST_LIMIT.phrases),
    *patterns(
        Cause.HOST_MEMORY,
        Weight.STATED,
        "OOM when allocating tensor",
        after=r".{0,170}byallocator(?:mkl)?cpu",
    ),
    *patterns(  # before TensorFlow named the allocator there too
        Cause.HOST_MEMORY,
        Weight.STATED,
        "OOM when allocating tensor",
        after=r"(?!.{0,170}byallocator)",
        near=r"allocator\(\w*(?:cpu|host)\w*\)ranout",
    ),
    *patterns(
        Cause.HOST_MEMORY, Weight.STATED, "ran out of memory", before=r"allocator\(\w*(?:cpu|host)\w*\)"
    ),
    *patterns(Cause.SHARED_MEMORY, Weight.LIKELY, "cannot allocate memory", before=r"</torch_\w+>"),
    *patterns(
        Cause.HOST_MEMORY, Weight.STATED, "runtime: out of memory", line="runtime: out of memory"
    ),  # Go
    *patterns(
        Cause.HOST_MEMORY,
        Weight.STATED,
        "sending SIGTERM to process",
        "sending SIGKILL to process",
        after=r".{0,80}(?:badness|oom_score)",
        says="earlyoom ended it.",
    ),
    *patterns(Cause.HOST_MEMORY, Weight.WARNING, "memory budget. Restarting"),
    *patterns(Cause.HOST_MEMORY, Weight.STATED, "OUT_OF_ME+ 0:125", "OUT_OF_MEMORY 0:125"),
    *patterns(
        Cause.CAPACITY, Weight.VAGUE, "cannot allocate memory", before="(?:cuda|gpu)error:", says=_WHOSE
    ),
    *patterns(Cause.HOST_MEMORY, Weight.LIKELY, "cannot allocate memory", after="(?!instatictls)"),
    *patterns(Cause.HOST_MEMORY, Weight.LIKELY, *oom.BAD_ALLOC.phrases),
    *patterns(
        Cause.HOST_MEMORY,
        Weight.LIKELY,
        "MemoryError",
        line=r"(?:^|\s)MemoryError(?::(?!.*(?i:gpu|cuda|vram|device|cumem))|$)",
    ),
    *patterns(Cause.CAPACITY, Weight.LIKELY, "OutOfMemoryError", after=r"\(\)", near="cuarrays|cuda"),
    *patterns(Cause.HOST_MEMORY, Weight.LIKELY, "OutOfMemoryError", after=r"\(\)"),
    *patterns(Cause.HOST_MEMORY, Weight.LIKELY, "memory allocation of", after=r"\d+bytesfailed"),
    *patterns(
        Cause.HOST_MEMORY,
        Weight.LIKELY,
        "is killed by signal: Killed",
        says="A data-loading worker got SIGKILL, which nearly always comes from the kernel's OOM killer.",
    ),
]

_SHARED = [
    *patterns(
        Cause.SHARED_MEMORY,
        Weight.STATED,
        "insufficient shared memory (shm)",
        "unexpected bus error encountered in worker",
        "not enough space for /dev/shm",
        "workers are out of shared memory",
        "error while creating shared memory segment",
        "unable to allocate shared memory(shm)",
        "failed to extend /dev/shm",
        "insufficient space in /dev/shm",
        "not enough space in /dev/shm",
        "exceeds /dev/shm size",
        "failed to increase the shared memory pool size",
    ),
    *patterns(Cause.SHARED_MEMORY, Weight.STATED, "unable to write to file </torch_"),
    *patterns(Cause.SHARED_MEMORY, Weight.STATED, "no space left on device", before=rf"(?:{_SHM}).{{0,160}}"),
    *patterns(Cause.SHARED_MEMORY, Weight.STATED, "no space left on device", after=r".{0,30}/dev/shm"),
    *patterns(Cause.SHARED_MEMORY, Weight.LIKELY, "is killed by signal: Bus error"),
    *patterns(Cause.SHARED_MEMORY, Weight.LIKELY, "error while attaching to shared memory segment"),
    *patterns(Cause.SHARED_MEMORY, Weight.WARNING, "instead of /dev/shm because /dev/shm has only"),
    *patterns(Cause.SHARED_MEMORY, Weight.VAGUE, "unable to open shared memory object"),
]

_GPU = [
    *patterns(
        Cause.OTHER_PROCESS,
        Weight.STATED,
        *oom.SERVER_START.phrases,
        says="The server sizes itself by the whole GPU, and part of it was taken before it started.",
        fix="Lower its share (gpu_memory_utilization in vLLM), or start it with `elbowroom run --alone`.",
    ),
    *patterns(
        Cause.OTHER_PROCESS,
        Weight.LIKELY,
        *oom.SERVER_PROFILING.phrases,
        says="Another process took or released memory while vLLM was measuring its own.",
        fix="Start it with `elbowroom run --alone`.",
    ),
    *patterns(
        Cause.CAPACITY,
        Weight.STATED,
        *oom.KV_CACHE.phrases,
        says="The weights leave too little room for the KV cache.",
        fix="Lower max_model_len or max_num_seqs, or raise gpu_memory_utilization.",
    ),
    *patterns(
        Cause.CAPACITY,
        Weight.STATED,
        "cudaMalloc failed: out of memory",
        "unable to allocate CUDA0 buffer",
        "failed to allocate CUDA0 buffer",
        fix="Offload fewer layers (-ngl), shorten the context (-c), or use a smaller quantisation.",
        near="ggml|llama",
    ),
    *patterns(
        Cause.CAPACITY,
        Weight.STATED,
        *oom.RMM.phrases,
        fix="Raise RMM's maximum pool size if you set one, or turn on spilling or managed memory.",
    ),
    # RMM and Thrust raise bad_alloc whatever CUDA answered, and then give the answer.
    *patterns(
        Cause.UNKNOWN,
        Weight.ECHO,
        "std::bad_alloc: CUDA error",
        after=r".{0,250}?cudaerror(?!at|memoryalloc)[a-z]",
    ),
    *patterns(Cause.CAPACITY, Weight.LIKELY, "std::bad_alloc: CUDA error"),
    # What is left of PyTorch's message when its start has been cut off.
    *patterns(Cause.CAPACITY, Weight.LIKELY, "total capacity", before=r"gpu\d+(?:;[\d.]+.ib|hasa)"),
    *patterns(Cause.CAPACITY, Weight.STATED, *oom.GPU.phrases),
    *patterns(Cause.CAPACITY, Weight.STATED, "tried to allocate", after=r"[\d.]+[a-z]+[(.]gpu\d"),
    *patterns(Cause.LIBRARY_MEMORY, Weight.STATED, "out of memory", after=r"\(\d\)inmagma"),
    *patterns(Cause.CAPACITY, Weight.STATED, "failed to allocate request for", after=r".{0,50}ondevice"),
    *patterns(
        Cause.CAPACITY,
        Weight.STATED,
        "failed to allocate",
        after=r"[\d.]+\w{1,5}(?:\(\d+bytes\))?(?:on|from)device",
    ),
    *patterns(Cause.CAPACITY, Weight.STATED, "bytes of device memory", before=r"errorallocating\d+"),
    *patterns(Cause.CAPACITY, Weight.STATED, "out of memory", before=AFTER_CUDA),
    *patterns(Cause.CAPACITY, Weight.STATED, "out of memory", after=r".{0,40}(?:cuda|gpu|\.cu\b)"),
    *patterns(
        Cause.CAPACITY, Weight.LIKELY, "out of memory", near=r"cuda|gpu|tensorrt|\[trt\]|bfc_allocator"
    ),
    *patterns(Cause.CAPACITY, Weight.LIKELY, "not enough memory", near="starpu|vram"),
    *patterns(
        Cause.CAPACITY, Weight.LIKELY, "failed to allocate memory", before=r"resource_?exhausted.{0,200}"
    ),
    *patterns(Cause.CAPACITY, Weight.LIKELY, "exceeds the base limit", before="input/outputarguments.{0,30}"),
    *patterns(
        Cause.OTHER_PROCESS,
        Weight.LIKELY,
        *(f"{held} by {who}" for held in ("used", "in use", "occupied") for who in _OTHERS),
        before=r"(?:(?:gpu|cuda|device|outof)memory|vram).{0,80}",
    ),
    *patterns(Cause.CAPACITY, Weight.VAGUE, "ResourceExhaustedError", says=_WHOSE),
    *patterns(Cause.CAPACITY, Weight.LIKELY, *oom.BUFFER.phrases),
    *patterns(Cause.CAPACITY, Weight.LIKELY, *oom.GAVE_UP.phrases),
    *patterns(
        Cause.CAPACITY,
        Weight.LIKELY,
        "NVML_SUCCESS == r INTERNAL ASSERT FAILED",
        says="PyTorch failed while writing its out-of-memory message, as it does under MIG.",
        after=r".{0,80}cudacachingallocator",
    ),
    *patterns(
        Cause.CAPACITY,
        Weight.LIKELY,
        *oom.ONNX.phrases,
        says="ONNX Runtime's arena could not grow. The message is the same for its arena in host RAM.",
        fix="Raise gpu_mem_limit if you set it, and set arena_extend_strategy to kSameAsRequested.",
    ),
    *patterns(Cause.CAPACITY, Weight.VAGUE, *_NO_MEMORY, says=_WHOSE, after=_NOT_NAMED, near=_GPU_PROGRAM),
    # CUDA's own text for it, which programs pass on after a colon.
    *patterns(
        Cause.CAPACITY,
        Weight.VAGUE,
        "out of memory",
        says=_WHOSE,
        line=r"(?:failed|[Ee]rror|\)): +out of memory\.?$|\b2\W{1,3}out of memory",
    ),
    *patterns(Cause.HOST_MEMORY, Weight.VAGUE, *_NO_MEMORY, says=_WHOSE, after=_NOT_NAMED),
]

PATTERNS = [*_HOST, *_SHARED, *_GPU]
