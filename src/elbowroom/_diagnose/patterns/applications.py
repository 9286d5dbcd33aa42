"""The messages of the applications and extensions that people run most, and of other makers' GPUs."""

from __future__ import annotations

from elbowroom._diagnose.causes import Cause
from elbowroom._diagnose.patterns.model import PatternsOf, Weight, patterns

_capacity = PatternsOf(Cause.CAPACITY)
_driver = PatternsOf(Cause.DRIVER)
_arch = PatternsOf(Cause.ARCH)
_no_device = PatternsOf(Cause.NO_DEVICE)
_missing_library = PatternsOf(Cause.MISSING_LIBRARY)
_not_gpu = PatternsOf(Cause.NOT_GPU)

_OTHER_TORCH = "A compiled extension was built for another version of PyTorch."
_NO_START = "The driver would not start, as happens after a suspend or without the nvidia_uvm module."
_EXTENSION = r"flash_attn|xformers|vllm|sgl_kernel|torch|cuda|mmcv|awq|exllama|nunchaku|sageatt"

_MEMORY = [
    *_capacity.stated(
        "MPS backend out of memory",
        "XPU out of memory",
        "hipErrorOutOfMemory",
        "not enough GPU video memory available",
        "system is out of GPU and shared host memory",
        "this error means you ran out of memory on your GPU",
        "got an OOM, unloading all loaded models",
        "ErrorOutOfDeviceMemory",
        "kIOGPUCommandBufferCallbackErrorOutOfMemory",
        "greater than the maximum allowed buffer size",
    ),
    *_capacity.stated("out of memory", before=r"(?:hip|rocm)error:"),
    *_capacity.stated("Allocation on device", line=r"Allocation on device(?: \d)?\s*$"),
    *_capacity.likely("invalid buffer size", after=r":[\d.]+gi?b"),
    *_capacity.likely("failed to allocate", after=r"(?:cuda|rocm|vulkan|sycl)\d+buffer"),
    *_capacity.likely("unable to allocate", after=r"(?:rocm|vulkan|sycl|cuda)\d+buffer"),
    *_capacity.likely("NvMapMemAllocInternalTagged", after=r":\d+error12"),
    *_capacity.likely("some modules are dispatched on the CPU or the disk"),
    *_capacity.likely("memory layout cannot be allocated", "trying to offload the whole model to the disk"),
    *_capacity.vague(
        "failed to allocate buffer for kv cache",
        "failed to allocate compute pp buffers",
        "failed to reserve graph",
        "VRAM grow failed",
        "may be due to resource limitations or an internal error",
    ),
    *_capacity.likely("failed with status 5", before=r"commandbuffer\d+"),  # Metal
    *_capacity.warning("skipping tactic", after=r".{0,40}(?:insufficientmemory|oomerror)"),
    *_capacity.warning("tactic device request", "do not have sufficient workspace memory"),
    *_capacity.vague("could not find any implementation for node", near="workspace|insufficientmemory"),
    *patterns(Cause.HOST_MEMORY, Weight.STATED, "os error 1455", "unable to allocate CPU buffer"),
]

_BUILDS = [
    *_missing_library.stated(
        "undefined symbol", says=_OTHER_TORCH, after=r":_zn?k?(?:\d+(?:c10|at\d|torch|caffe2)|tin3c10)"
    ),
    *_missing_library.likely("DLL load failed while importing", says=_OTHER_TORCH, line=rf"(?i){_EXTENSION}"),
    *_missing_library.likely("DLL load failed while importing _", says=_OTHER_TORCH, near=_EXTENSION),
    *_missing_library.likely(
        "operator torchvision::nms does not exist", "couldn't load custom C++ ops", says=_OTHER_TORCH
    ),
    *_missing_library.warning("xFormers can't load C++/CUDA extensions", says=_OTHER_TORCH),
    *_missing_library.likely(
        "xFormers wasn't build with CUDA support",
        "xFormers wasn't built with CUDA support",
        "FlashAttention2 has been toggled on, but it cannot be used",
        "required library version not found: libbitsandbytes",
        "could not find the bitsandbytes CUDA binary",
        "could not load bitsandbytes native library",
        "CUDA Setup failed despite CUDA being available",
        "CUDA SETUP: CUDA detection failed",
        "no CUDA Runtime library found",
        "could not find a CUDA runtime",
        "CUDA nvcc compiler not found",
        "cannot find a working triton installation",
        "could not load any common_ops library",
    ),
    *_missing_library.likely("no module named", after=r"'[\w.]*(?:_cuda|\._c|\._ext)'", near=_EXTENSION),
    *_missing_library.likely(
        "_OpNamespace", says=_OTHER_TORCH, after=r"'?'(?:_\w*c|torchvision)'objecthasno"
    ),
    *_missing_library.likely("has no attribute", after=r"'c(?:de)?quantize_blockwise|'cadam\d"),
    *_missing_library.likely("name 'str2optimizer", "no CUDA toolset found", "THC/THC.h: No such file"),
    *_missing_library.vague("ggml_backend_load_best: failed to load", line=r"(?i)cuda|hip|\.dll"),
    *_missing_library.vague("ninja build failed", near="flashinfer"),
    *_missing_library.likely("binary not found at", before=r"configured(?:cuda|rocm)"),
    *_missing_library.likely("implementation for device cuda", after=r":\d+notfound"),
    *_missing_library.likely(
        "undefined symbol", says=_OTHER_TORCH, after=":_z", before=rf"(?:{_EXTENSION}).{{0,90}}"
    ),
    *_missing_library.vague("returned non-zero exit status", before=r"cuda_utils.{0,290}"),
    *_missing_library.warning("bitsandbytes was compiled without GPU support"),
    *_missing_library.vague(
        "error building extension",
        "has no attribute 'ds_opt_adam'",
        says="An extension did not compile. The compiler's own error is further up.",
    ),
    *_missing_library.stated(
        "cannot open shared object file", before=r"lib(?:amdhip|hip|roc|miopen|hsa|rccl)[\w.-]{0,40}:"
    ),
    *_driver.stated(
        "unsupported GNU version",
        "unsupported Microsoft Visual Studio version",
        "is greater than the maximum required version by CUDA",
        says="This CUDA toolkit does not accept the host's compiler.",
    ),
    *_driver.stated(
        "engine plan file is not compatible with this version of TensorRT",
        "version tag does not match",
        says="The engine was built with another version of TensorRT.",
    ),
    *_driver.likely("magic tag does not match", "unexpected call to stub", near="trt|tensorrt|engine"),
    *_driver.stated(
        "but CUDA.jl was precompiled for CUDA",
        "CUDA.jl only supports NVIDIA drivers for CUDA",
        "CUDA driver too old",
        "CUDA runtime too old",
    ),
    *_driver.likely("requires use of the NVIDIA open kernel modules", "(Unsupported PTX version)"),
    *_driver.likely("symbol lookup for", after=r"(?:cu|nvml)\w+failed"),
    *_driver.likely("OptiX initialization failed with error code 7801"),
    *_driver.stated("but running against", after=r"cu(?:blas|dnn)"),
    *_driver.warning("with a driver that only supports up to"),
]

_ARCHITECTURES = [
    *_arch.stated(
        "unable to find code object for all current devices",
        "CUDA binary kernel for this graphics card",
        "CUDA backend requires compute capability",
        "type fp8e4nv not supported in this architecture",
        "fp8e4nv data type is not supported on CUDA arch",
        "your setup doesn't support bf16/gpu",
    ),
    *_arch.stated("for GPU arch", after=r":gfx", near="tensile"),
    *_arch.likely("could not initialize Tensile host", "HSA_STATUS_ERROR_INVALID_ISA", "unsupported SM: 0x"),
    *_arch.likely("kernel is not available. Make sure you", "computeCapability not supported"),
    *_arch.likely("hipBLASLt on a unsupported architecture", "requires A100/A800 or H100/H800"),
    *_arch.vague("no available kernel. Aborting execution"),
    *_arch.vague("PassManager::run failed", says="Triton could not compile a kernel for this GPU."),
    *_arch.warning("amdgpu is not supported", "CUDA GPU is too old"),
    *_arch.likely(
        "operation not supported",
        says="Old and virtual GPUs lack cudaMallocAsync, which ComfyUI uses by default.",
        before="cudaerror:",
        near="comfy|cudamallocasync",
    ),
    *_arch.likely("named symbol not found at line", "cublasLt ran into an error"),
]

# Ollama gives the number that the driver or the runtime answered.
_BY_NUMBER = (
    "cudart init failure",
    "cuda driver library init failure",
    "cudaSetDevice err",
    "cuInit err",
    "nvml vram init failure",
)
_DEVICES = [
    *_no_device.likely(*_BY_NUMBER, says=_NO_START, after=r":(?:999|3|100|304|802)(?!\d{1,3}\D)"),
    *_driver.warning(*_BY_NUMBER, after=r":(?:35|803|804)(?!\d{1,3}\D)"),
    *_no_device.stated(
        "no HIP GPUs are available", "no ROCm-capable device is detected", "ROCk module is NOT loaded"
    ),
    *_no_device.stated("found no Cycles device of the specified type"),
    *_no_device.likely("can only be used", after=r"(?:on|with)cuda", near="precision"),
    *_no_device.likely("is larger than the number of available GPUs", "failure during GPU discovery"),
    *_no_device.likely("specified on host", before=r"noslot'\d+'"),  # DeepSpeed
    *_no_device.likely("named symbol not found", before=r"(?:error|failure)500:", near="getdevicecount"),
    *_no_device.vague("OptiX initialization failed", "unexpected error from hipGetDeviceCount"),
    *_no_device.likely("UndefVarError: libcuda not defined"),
    *_no_device.stated("permission denied", before=r"/dev/kfd.{0,20}"),
    *_no_device.warning("not compiled with GPU offload support", "no usable GPU found"),
    *patterns(
        Cause.ILLEGAL_ACCESS,
        Weight.STATED,
        "HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION",
        "HSA_STATUS_ERROR_MEMORY_FAULT",
        "illegal address in HIP",
    ),
    *patterns(Cause.ILLEGAL_ACCESS, Weight.LIKELY, "launch failed in CUDA queue", "launch failed in cuCtx"),
    *patterns(Cause.ILLEGAL_ACCESS, Weight.LIKELY, "Myelin Error in", after=r"\w+:700"),
    *patterns(Cause.LAUNCH, Weight.STATED, "are larger than launch bounds"),
    *patterns(Cause.WRONG_DEVICE, Weight.STATED, "placeholder storage has not been allocated on MPS"),
    *patterns(Cause.WATCHDOG, Weight.LIKELY, "timeout, signaled seq", "reason: GPU Hang"),
    *patterns(
        Cause.COLLECTIVE,
        Weight.STATED,
        "doesn't have NCCL built in",
        "doesn't support faster communication broadband via P2P",
        "was build without libuv support",
    ),
]

_OTHERS = [
    *patterns(
        Cause.UNKNOWN,
        Weight.VAGUE,
        "watchdog timeout (self.watchdog_timeout",
        "HostBuffer.read_file_slice failed",
        "hostbuf_file_reader_read failed",
        "could not find any implementation for node",
        "miopenStatusUnknownError",
        "miopenStatusInternalError",
        says="That message has no single cause.",
    ),
    *patterns(Cause.UNKNOWN, Weight.VAGUE, "GGML_ASSERT", line=r"(?i)cuda|hip|vulkan|metal"),
    *_not_gpu.vague("could not find plugin", near="trt|tensorrt", says="A plugin was not loaded."),
    *_not_gpu.likely("a tensor with all NaNs was produced", says="The model's numbers overflowed."),
    *_not_gpu.likely("FlashAttention only support fp16 and bf16", says="It was given float32."),
    *_not_gpu.likely("cannot deserialize with an empty memory buffer", says="The engine's file is empty."),
    *patterns(
        Cause.UNKNOWN,
        Weight.ECHO,
        "llama runner process has terminated",
        "llama runner process no longer running",
        "model runner has unexpectedly stopped",
        "capture cuda graph failed",
        "received sigquit from a child process",
        says="This only reports that another part of the program failed.",
    ),
    *patterns(
        Cause.NOT_GPU,
        Weight.HARMLESS,
        "gpu VRAM usage didn't recover within timeout",
        "this card most likely does not support cuda-malloc",
        "torch was not compiled with flash attention",
        "expandable_segments not supported on this platform",
        "amdgpu.ids: No such file or directory",
        "async_io requires the dev libaio",
        "please specify the CUTLASS repo directory",
        "sparse_attn requires a torch version",
        "1. CUDA driver not installed",
        "2. CUDA not installed",
    ),
]

PATTERNS = [*_MEMORY, *_BUILDS, *_ARCHITECTURES, *_DEVICES, *_OTHERS]
