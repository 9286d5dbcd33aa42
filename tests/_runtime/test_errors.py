"""Which errors mean "no memory", in the words of those who raise them."""

import builtins
import errno

import pytest
from cuda.bindings import driver, runtime

from elbowroom._runtime.oom import ErrorKind, classify

Group = getattr(builtins, "ExceptionGroup", None)
needs_groups = pytest.mark.skipif(Group is None, reason="needs Python 3.11")


def named(name, text="", base=Exception):
    return type(name, (base,), {})(text)


def torch_says(text):
    return RuntimeError(
        f"CUDA error: {text}\nCompile with `TORCH_USE_CUDA_DSA` to enable device-side assertions."
    )


def chained(error, **links):
    for name, other in links.items():
        setattr(error, f"__{name}__", other)
    return error


NO_MEMORY = [
    MemoryError(),
    OSError(errno.ENOMEM, "Cannot allocate memory"),
    RuntimeError("cuda runtime error (2) : out of memory at THCStorage.cu:58"),
    RuntimeError("CUDA out of memory. Tried to allocate 3.00 GiB"),
    named("OutOfMemoryError", "Allocation on device", RuntimeError),
    torch_says("out of memory"),
    torch_says("CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes."),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
    RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"),
    RuntimeError("Triton Error [CUDA]: out of memory"),
    named("CUDARuntimeError", "cudaErrorMemoryAllocation"),
    named("CUSOLVERError", "CUSOLVER_STATUS_ALLOC_FAILED"),
    named("CuSparseError", "CUSPARSE_STATUS_ALLOC_FAILED"),
    named("CURANDError", "CURAND_STATUS_ALLOCATION_FAILED"),
    named("cuBLASError", "ALLOC_FAILED (3)"),
    named("cublasAllocFailed"),
    named("CudaAPIError", "[2] Call to cuMemAllocManaged results in CUDA_ERROR_OUT_OF_MEMORY"),
    RuntimeError(driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY),
    RuntimeError(runtime.cudaError_t.cudaErrorMemoryAllocation),
    named("XlaRuntimeError", "RESOURCE_EXHAUSTED: Out of memory allocating 4096 bytes."),
    ValueError("RESOURCE_EXHAUSTED: Failed to allocate request for 1.00GiB on device ordinal 0"),
    named("JaxRuntimeError", "INTERNAL: operation gpusolverDnCreate failed: cuSolver allocation failed"),
    named("ResourceExhaustedError", "failed to allocate memory [Op:AddV2]"),
    named("InternalError", "Failed copying input tensor: Dst tensor is not initialized."),
    named("RuntimeException", "Failed to allocate memory for requested buffer of size 4096"),
    named("Fail", "Available memory of 0 is smaller than requested bytes of 4096"),
    named("DistBackendError", "unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'"),
    named("DistBackendError", "Failed to CUDA calloc 4096 bytes"),
    RuntimeError("std::bad_alloc: out_of_memory: RMM failure"),
]
DOUBTFUL = [
    torch_says("CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR"),
    RuntimeError("cuFFT error: CUFFT_INTERNAL_ERROR"),
    RuntimeError("FIND was unable to find an engine to execute this computation"),
    named("CUSOLVERError", "CUSOLVER_STATUS_INTERNAL_ERROR"),
    named("CuSparseError", "CUSPARSE_STATUS_INSUFFICIENT_RESOURCES"),
    named("CURANDError", "CURAND_STATUS_INITIALIZATION_FAILED"),
    named("cuSOLVERError", "INTERNAL_ERROR (7)"),
    named("XlaRuntimeError", "INTERNAL: cuSolver internal error"),
    named("NcclError", "NCCL_ERROR_UNHANDLED_CUDA_ERROR"),
]
FATAL = [
    torch_says("an illegal memory access was encountered"),
    torch_says("device-side assert triggered"),
    torch_says("unspecified launch failure"),
    torch_says("misaligned address"),
    torch_says("uncorrectable ECC error encountered"),
    named("CUDARuntimeError", "cudaErrorLaunchTimeout"),
    RuntimeError(driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS),
    named("XlaRuntimeError", "RESOURCE_EXHAUSTED: failed to allocate 8 bytes: CUDA_ERROR_ILLEGAL_ADDRESS"),
]
OTHER = [
    ValueError("shapes do not match"),
    KeyError("out of memory"),
    FileNotFoundError(errno.ENOENT, "No such file", "logs/run_out_of_memory.txt"),
    FileNotFoundError(errno.ENOENT, "No such file", "out of memory.txt"),
    RuntimeError("no room in the zoom"),
    KeyboardInterrupt(),
    torch_says("too many resources requested for launch"),
    torch_says("CUBLAS_STATUS_INVALID_VALUE"),
    RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_COMPILATION_FAILED"),
    RuntimeError(driver.CUresult.CUDA_ERROR_NOT_INITIALIZED),
    named("OutOfResources", "out of resource: shared memory, Required: 2, Hardware limit: 1."),
    named("RpcError", "RESOURCE_EXHAUSTED: Received message larger than max"),
    named("ResourceExhaustedError", "checkpoint.tmp; No space left on device"),
]
CASES = {
    ErrorKind.NO_MEMORY: NO_MEMORY,
    ErrorKind.DOUBTFUL: DOUBTFUL,
    ErrorKind.FATAL: FATAL,
    ErrorKind.OTHER: OTHER,
}


@pytest.mark.parametrize("kind", CASES, ids=lambda kind: kind.name)
def test_each_way_of_saying_it(kind):
    assert [(error, classify(error)) for error in CASES[kind] if classify(error) is not kind] == []


def test_a_cause_counts_but_a_handlers_own_mistake_does_not():
    assert classify(chained(ValueError("in layer 3"), cause=MemoryError())) is ErrorKind.NO_MEMORY
    assert classify(chained(NameError("cleanup"), context=MemoryError())) is ErrorKind.OTHER


@pytest.mark.parametrize("link", ["cause", "context"])
def test_a_fatal_error_anywhere_in_the_chain_decides(link):
    assert classify(chained(MemoryError(), **{link: FATAL[0]})) is ErrorKind.FATAL


def test_what_the_caller_was_handling_does_not_count():
    assert classify(chained(MemoryError(), context=FATAL[0]), outside=FATAL[0]) is ErrorKind.NO_MEMORY
    assert classify(chained(ValueError(), cause=NO_MEMORY[0]), outside=NO_MEMORY[0]) is ErrorKind.OTHER


@needs_groups
def test_a_group_lacks_memory_only_if_every_member_does():
    assert classify(Group("", [MemoryError(), Group("", [MemoryError()])])) is ErrorKind.NO_MEMORY
    assert classify(Group("out of memory", [MemoryError(), ValueError()])) is ErrorKind.OTHER
    assert classify(Group("", [MemoryError(), FATAL[0]])) is ErrorKind.FATAL


def test_odd_exceptions_do_no_harm():
    class Unprintable(Exception):
        def __str__(self):
            raise ZeroDivisionError

    looped = ValueError()
    assert classify(chained(looped, cause=chained(ValueError(), cause=looped))) is ErrorKind.OTHER
    assert classify(Unprintable()) is ErrorKind.OTHER
