"""As much of CuPy and PyTorch as the adapters use, on the simulated GPU, whose memory the host can reach."""

import collections
import contextlib
import ctypes
import math
import sys
import threading
import weakref
import zlib
from types import SimpleNamespace

import numpy

import elbowroom
from elbowroom._cuda import driver

MIB = 1 << 20
assert sys.platform == "win32" or elbowroom.guard()
cuda = ctypes.CDLL(driver.SONAME)
cuda.cuInit(0)


def call(name, *arguments):
    if code := getattr(cuda, name)(*arguments):
        raise RuntimeError("CUDA error: out of memory" if code == 2 else f"{name}: CUDA error {code}")


def make(name, *arguments):
    call(name, ctypes.byref(made := ctypes.c_void_p()), *arguments)
    return made.value or 0


def use(ordinal):
    call("cuCtxSetCurrent", ctypes.c_void_p(make("cuDevicePrimaryCtxRetain", ordinal)))


def current():
    return make("cuCtxGetDevice")


def spy(*names):
    """Notes the Executor's calls of these functions, with their arguments."""
    noted, loaded = [], driver.load()
    for name in names:
        real = getattr(loaded, name)
        setattr(
            loaded,
            name,
            lambda *arguments, name=name, real=real: noted.append((name, *arguments)) or real(*arguments),
        )
    return noted


def view(array):
    if isinstance(array, numpy.ndarray):
        return array
    described = array.__cuda_array_interface__
    return numpy.asarray(SimpleNamespace(__array_interface__=described, keeps=array))


class Thread(threading.local):
    def __init__(self):
        self.streams, self.hooks, self.handles = {}, [], {}


this = Thread()
live = weakref.WeakSet()
handed_out = collections.Counter()
emptied = []  # the streams whose caches CuPy was told to free; None is all of them


class Memory:
    ptr = 0

    def __init__(self, size, *, is_managed=False):
        self.size, self.device_id, self.stream = size, current(), Stream.current().ptr
        wanted = ctypes.c_size_t(max(size, 1))
        self.ptr = make("cuMemAllocManaged", wanted, 1) if is_managed else make("cuMemAlloc_v2", wanted)
        self.mem = weakref.proxy(self)
        live.add(self)
        handed_out[self.device_id] += size
        for hook in this.hooks:
            hook.malloc_postprocess(device_id=0, size=size, mem_size=size, mem_ptr=self.ptr, pmem_id=0)

    def __del__(self, cuda=cuda, c_void_p=ctypes.c_void_p, this=this):
        cuda.cuMemFree_v2(c_void_p(self.ptr))
        for hook in this.hooks:
            hook.free_postprocess(device_id=0, mem_size=self.size, mem_ptr=self.ptr, pmem_id=0)


class Stream:
    def __init__(self, ptr=None, device=None):
        self.ptr = self.cuda_stream = make("cuStreamCreate", 1) if ptr is None else ptr

    @classmethod
    def from_external(cls, other):
        return cls(other.__cuda_stream__()[1])

    @staticmethod
    def current(ordinal=None):
        return this.streams.get(current() if ordinal is None else ordinal) or Stream(0)

    def use(self):
        this.streams[current()] = self

    __enter__ = use

    def is_capturing(self):
        return False


class Array:
    flags = SimpleNamespace(forc=True, c_contiguous=True)
    base, strides, device = None, None, contextlib.nullcontext()
    allocate = Memory

    def __init__(self, shape, dtype="u1", data=None, **how):
        self.shape, self.dtype = tuple(numpy.atleast_1d(shape).tolist()), numpy.dtype(dtype)
        self.itemsize = self.dtype.itemsize
        self.nbytes = math.prod(self.shape) * self.itemsize
        self.data = data or (Memory(self.nbytes, **how) if how else Array.allocate(self.nbytes))

    @property
    def __cuda_array_interface__(self):
        return {"shape": self.shape, "typestr": self.dtype.str, "data": (self.data.ptr, False), "version": 3}

    def view(self):
        other = type(self)(self.shape, self.dtype, self.data)
        other.base = self.base or self
        return other

    def copy(self):
        (other := type(self)(self.shape, self.dtype))[...] = self
        return other

    def __setitem__(self, where, values):
        view(self)[where] = view(values) if isinstance(values, Array) else values

    def fill(self, value):
        self[...] = value

    def tolist(self):
        return view(self).tolist()

    def __rmul__(self, factor):
        return factor * view(self)

    def __array__(self, dtype=None, copy=None):
        return view(self)


class Tensor(Array):
    layout, is_cuda, is_quantized, is_nested = "strided", True, False, False
    _version, is_leaf = 0, True
    detach, clone = Array.view, Array.copy

    def fill_(self, value):
        self.fill(value)
        return self

    def item(self):
        return view(self).item()

    def numel(self):
        return math.prod(self.shape)

    def element_size(self):
        return self.dtype.itemsize

    def get_device(self):
        return self.data.device_id

    def data_ptr(self):
        return self.data.ptr

    def untyped_storage(self):
        self.data.nbytes = lambda size=self.data.size: size
        return self.data

    def record_stream(self, stream):
        self.data.recorded = stream.ptr

    def is_contiguous(self):
        return True

    def is_conj(self):
        return False

    is_neg = is_inference = is_conj

    def __matmul__(self, other):
        blas()
        return other


def need_handle(library):
    hooks, this.hooks = this.hooks, []
    if library not in this.handles:
        this.handles[library] = Memory(12 * MIB)
        live.discard(this.handles[library])
    this.hooks = hooks


def blas():
    need_handle("cuBLAS")


def solver(*_):
    need_handle("cuSOLVER")


def held_bytes(ordinal):
    return sum(each.size for each in list(live) if each.device_id == ordinal)


UFUNCS = {
    name: lambda a, b, out, name=name: getattr(numpy, name)(view(a), view(b), out=view(out))
    for name in ("add", "minimum", "maximum")
}


def install_cupy():
    class MemoryPool:
        def malloc(self, size):
            return Memory(size)

        def free_all_blocks(self, stream=None):
            emptied.append(stream and stream.ptr)

        def total_bytes(self):
            return held_bytes(current())

        def free_bytes(self):
            return 0

    class MemoryHook:
        def __enter__(self):
            this.hooks.append(self)
            return self

        def __exit__(self, *_):
            this.hooks.remove(self)

    def checksum(_blocks, _threads, arguments):
        address, size, total = arguments
        total[...] = zlib.crc32(ctypes.string_at(int(address), int(size)))

    pool = MemoryPool()
    Array.allocate = pool.malloc
    inner = SimpleNamespace(
        Stream=Stream,
        MemoryPool=MemoryPool,
        MemoryHook=MemoryHook,
        Device=lambda ordinal: SimpleNamespace(use=lambda: use(ordinal)),
        device=SimpleNamespace(get_cublas_handle=blas, get_cusolver_handle=solver),
        get_allocator=lambda: Array.allocate,
        set_allocator=lambda allocate: setattr(Array, "allocate", allocate),
        memory=SimpleNamespace(OutOfMemoryError=RuntimeError),
        get_current_stream=Stream.current,
    )
    sys.modules["cupy"] = SimpleNamespace(
        ndarray=Array,
        empty=Array,
        zeros=Array,
        RawKernel=lambda *_: checksum,
        cuda=inner,
        get_default_memory_pool=lambda: pool,
        **UFUNCS,
    )
    return Array


def install_torch():
    def counts(ordinal):
        held = {"all": {"current": held_bytes(ordinal), "allocated": handed_out[ordinal]}}
        held["all"]["freed"] = handed_out[ordinal] - held_bytes(ordinal)
        return {"reserved_bytes": held, "active_bytes": held, "allocated_bytes": held} | {
            "inactive_split_bytes": {"all": {"current": 0}}
        }

    inner = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: False,
        current_stream=Stream.current,
        ExternalStream=Stream,
        set_device=use,
        set_stream=Stream.use,
        current_device=current,
        get_allocator_backend=lambda: "native",
        memory_stats_as_nested_dict=counts,
        memory_snapshot=lambda: [
            {
                "device": each.device_id,
                "stream": each.stream,
                "total_size": each.size,
                "allocated_size": each.size,
            }
            for each in list(live)
        ],
    )
    sys.modules["torch"] = SimpleNamespace(
        Tensor=Tensor,
        strided="strided",
        float32="f4",
        uint8="u1",
        cuda=inner,
        _C=SimpleNamespace(_cuda_getCurrentRawStream=lambda ordinal: Stream.current(ordinal).ptr),
        is_inference_mode_enabled=lambda: False,
        empty=lambda shape, dtype, device: Tensor(shape, dtype),
        eye=lambda size, dtype, device: Tensor((size, size), dtype),
        linalg=SimpleNamespace(cholesky_ex=solver),
        from_numpy=lambda array: array,
        **UFUNCS,
    )
    from elbowroom._runtime import frameworks

    vars(frameworks.TORCH)["sees_gpu_growth"] = False  # there is no libc10_cuda.so to hook
    frameworks.TORCH.extremes = frameworks.NUMPY.extremes  # these tensors have NumPy's types
    return Tensor


class OnTheGpus:
    """For graphs.py."""

    devices = ("cuda:0", "cuda:1")
    view = staticmethod(view)

    def __init__(self, kind):
        self._kind = kind

    def source(self, values, rng):
        if self._kind is None or rng.random() < 0.5:
            return values
        use(rng.randrange(2))
        (array := self._kind(values.shape, values.dtype))[...] = values
        return array
