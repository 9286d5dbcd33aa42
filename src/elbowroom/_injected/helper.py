"""Frees and measures a job's caches. The shim compiles this text in, and runs it in the job's interpreter.

So it suits Python 3.8, uses the standard library alone, and imports no framework: it acts only on those
that the job has loaded. `serve` is called on the shim's helper thread, never on the job's own.
"""

from __future__ import annotations

import _thread
import atexit
import gc
import os
import sys

TYPE_CHECKING = False  # an import from a file could wait for a lock that the failing thread holds
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from types import FrameType
    from typing import Any

# Generated from native/abi by tools/generate_abi.py. Do not edit.
SPARE_SIGNAL = 63
NOTE_SLOTS = 64
POOLS_SIZE = 200
OP_RECLAIM = 0
OP_CHECK_PRIVATE_POOL = 1
OP_INTERRUPTED = 2
OP_WHERE = 3
OP_PREPARE = 4
OP_MEASURE = 5
OP_WATCH = 6
OP_SAY = 7
OP_TRACE_CUPY = 8
OP_PACK_TORCH = 9
ALLOW_CACHES = 1
ALLOW_TORCH = 2
ALLOW_CALLBACKS = 4


class HelperRequest:
    """The argument of `serve`."""

    op = 0
    thread = 0
    gpu = 0
    allowed = 0
    stage = 0
    stacks_fd = 0


class HelperReply:
    """The result of `serve`."""

    torch_unlocks = False
    has_next_stage = False
    in_private_pool = False
    has_faulthandler = False
    is_measured = False
    is_kernel = False
    cached_bytes = 0
    where = b""
    pools = b""


# End of the generated part.

_UNLOCK = "release_lock_on_cudamalloc"
_RESET_BY_ANY_SETTING = ("max_split_size_mb", "garbage_collection_threshold", "roundup_power2_divisions")
_TOOLKITS = ("_tkinter", "PyQt5.QtCore", "PyQt6.QtCore", "PySide2.QtCore", "PySide6.QtCore", "wx")
_CLOSED_POOLS = {"jax": "JAX", "tensorflow": "TensorFlow", "rmm": "RMM"}  # which we cannot look into
_MOST_TRACEBACK = 32 << 10
_SECRET_NAMES = (
    "KEY",
    "TOKEN",
    "SECRET",
    "PASS",
    "_PWD",
    "CRED",
    "AUTH",
    "COOKIE",
    "URL",
    "URI",
    "DSN",
    "PROXY",
)
# Words that only contain one of those.
_HARMLESS_WORDS = ("AUTHOR_", "TOKENIZER", "NO_PROXY", "KEYWORD", "BYPASS", "PASSES", "SECURITY", "DURING")
# How the names begin of variables whose long values are settings, and belong in a diagnosis.
_SETTINGS = ("HOSTNAME", "CUDA_", "PYTORCH_", "NCCL_", "XLA_", "CONDA_", "SLURM_JOB_", "ELBOWROOM_")

# An interpreter that shut down while we were inside a framework would abort the process.
_serving = _thread.allocate_lock()
atexit.register(_serving.acquire, True, 5)
call_at_exit = atexit.register  # for python.c
_torch_unlocks: bool | None = None
_wrap_allocator: Callable[[Any, Any, Any], object]
cell_numbers: dict[str, int] = {}  # by the name of a cell's file; python.c reads it too


def _quietly(action: Callable[[], object]) -> None:
    try:  # noqa: SIM105 - contextlib may be half imported by the thread that is waiting for us
        action()
    except Exception:  # a framework half imported, or unlike any we know: the others may still help
        pass


def _empty_torch() -> None:
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and cuda.is_initialized():
        cuda.empty_cache()


def cupy_pools() -> set[Any]:
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return set()
    # The job may have installed a pool of its own; its allocator is then that pool's bound method.
    pools = (cupy.get_default_memory_pool(), getattr(cupy.cuda.get_allocator(), "__self__", None))
    return {pool for pool in pools if isinstance(pool, cupy.cuda.MemoryPool)}


def _empty_cupy() -> None:
    for pool in cupy_pools():
        pool.free_all_blocks()


def numba_managers() -> dict[int, Any]:
    """Return Numba's memory manager for each GPU on which it has a context."""
    module = sys.modules.get("numba.cuda.cudadrv.driver")
    # Not getattr: a missing attribute of Numba's driver object initialises CUDA.
    devices = dict(vars(module.driver).get("devices", {})) if module else {}
    contexts = {ordinal: device.primary_context for ordinal, device in devices.items()}
    return {ordinal: context.memory_manager for ordinal, context in contexts.items() if context is not None}


def _empty_numba() -> None:
    for manager in numba_managers().values():
        manager.deallocations.clear()


def empty_caches(may_empty_torch: bool = True) -> None:
    """Empty every loaded framework's cache. PyTorch's is last, since the others may borrow its allocator."""
    for empty in (_empty_numba, _empty_cupy, _empty_torch)[: 3 if may_empty_torch else 2]:
        _quietly(empty)


def torch_pool(stats: Any) -> tuple[int, int]:
    """Return the bytes that PyTorch holds, and the part that can be given back, from its statistics.

    Gaps between live tensors cannot be, except in expandable segments, whose gaps it does not count.
    """
    names = ("reserved_bytes", "active_bytes", "inactive_split_bytes")
    reserved, active, gaps = (stats[name]["all"]["current"] for name in names)
    return reserved, max(0, reserved - active - gaps)


def _measure(gpu: int, allowed: int, reply: HelperReply) -> None:
    """Fill in what emptying the caches would free, and the live and reserved bytes of each pool.

    The GPU's context must be current.
    """
    sizes = {name: "null" for module, name in _CLOSED_POOLS.items() if module in sys.modules}
    try:
        cuda = sys.modules.get("torch.cuda")
        if cuda is not None and not cuda.is_initialized():
            cuda = None
        cupy = cupy_pools() if allowed & ALLOW_CACHES else ()
        reply.cached_bytes = sum(int(pool.free_bytes()) for pool in cupy)
        if cuda is not None and allowed & ALLOW_TORCH:
            stats = cuda.memory_stats_as_nested_dict(gpu)
            reserved, cached_bytes = torch_pool(stats)
            reply.cached_bytes += cached_bytes
            sizes["PyTorch"] = f"[{stats['active_bytes']['all']['current']},{reserved}]"
        reply.is_measured = bool(allowed & (ALLOW_CACHES if cuda is None else ALLOW_TORCH))
        if reserved := sum(int(pool.total_bytes()) for pool in cupy):
            sizes["CuPy"] = f"[{sum(int(pool.used_bytes()) for pool in cupy)},{reserved}]"
    except Exception:  # a framework half imported, or unlike any we know
        pass
    reply.pools = ",".join(f'"{name}":{size}' for name, size in sizes.items()).encode()


def call_nested(function: Callable[[], object]) -> None:
    """For python.c, which checks the layout of frames against the two that this makes."""
    (lambda: function())()


def set_wrap_allocator(function: Callable[[Any, Any, Any], object]) -> None:
    """For python.c."""
    global _wrap_allocator
    _wrap_allocator = function


def _trace_cupy() -> None:
    """Have the shim see CuPy's allocations. Any allocator but a pool's own is left alone."""
    cuda = sys.modules["cupy.cuda"]
    allocator = cuda.get_allocator()
    if isinstance(pool := allocator.__self__, cuda.MemoryPool) and allocator == pool.malloc:
        _wrap_allocator(cuda, allocator, pool)


def _callbacks() -> list[Callable[[], object]]:
    return list(getattr(sys.modules.get("elbowroom._runtime.callbacks"), "registered", ()))


def _collect_garbage() -> None:
    """Collect garbage, unless a GUI toolkit is loaded: its objects abort if another thread destroys them."""
    if not any(name in sys.modules for name in _TOOLKITS):
        gc.collect()


def reclaim_steps(
    callbacks: list[Callable[[], object]], collect: Callable[[], object], report: Callable[[str], object]
) -> list[Callable[[], object]]:
    """Return the steps that free memory into the caches, in order: garbage, each callback, garbage again."""

    def guarded(callback: Callable[[], object]) -> Callable[[], None]:
        def call() -> None:
            try:
                callback()
            except Exception as error:  # only a callback's first error is raised this far
                report(f"the on_pressure callback {callback.__qualname__} raised {error!r}")

        return call

    return [collect, *map(guarded, callbacks), collect] if callbacks else [collect]


def _report(text: str) -> None:
    _say(f"elbowroom: {text}\n")


def _reclaim(stage: int, allowed: int) -> bool:
    """Take one step (none at stage 0) and empty the caches. Return whether there is another step."""
    steps = reclaim_steps(_callbacks(), _collect_garbage, _report) if allowed & ALLOW_CALLBACKS else []
    if 0 < stage <= len(steps):
        _quietly(steps[stage - 1])
    if allowed & ALLOW_CACHES:
        empty_caches(bool(allowed & ALLOW_TORCH))
    return stage < len(steps)


def torch_settings() -> dict[str, str]:
    """Return the settings of PyTorch's allocator."""
    read = vars(sys.modules.get("torch._C", sys)).get("_accelerator_getAllocatorSettings")
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    return split_settings(read() if read else given)


def _turn_on_in_torch(name: str) -> bool | None:
    """Turn on a setting of PyTorch's allocator, unless the user has chosen it.

    Returns whether it is on, or None if no PyTorch that has settings is loaded yet.
    """
    native = vars(sys.modules.get("torch._C", sys))
    change = native.get("_accelerator_setAllocatorSettings") or native.get(
        "_cuda_cudaCachingAllocator_set_allocator_settings"
    )
    if change is None:
        return None
    settings = torch_settings()
    if native["_cuda_getAllocatorBackend"]() != "native" or name in settings:
        return settings.get(name) == "True"
    # Without a way to read them, the program may have changed the others since it started.
    kept = settings if "_accelerator_getAllocatorSettings" in native else _RESET_BY_ANY_SETTING
    change("".join(f"{each}:{settings[each]}," for each in settings if each in kept) + f"{name}:True")
    return True


def unlock_torch() -> bool:
    """Have PyTorch let go of its allocator's lock while it calls the driver. It can from version 2.2.

    Under that lock no tensor can be freed, and a thread that polls `memory_stats` keeps the GIL from us.
    Returns whether it does let go.
    """
    global _torch_unlocks
    if _torch_unlocks is None:
        _torch_unlocks = False  # which stays if this version refuses the setting
        _torch_unlocks = _turn_on_in_torch(_UNLOCK)
    return bool(_torch_unlocks)


def split_settings(text: str) -> dict[str, str]:
    """Parse allocator settings, such as `a:1,b:[2:3,4:5]`."""
    items: list[str] = []
    for piece in text.replace(" ", "").split(","):
        if items and items[-1].count("[") > items[-1].count("]"):
            items[-1] += "," + piece
        elif piece:
            items.append(piece)
    return {name: value for name, _, value in (item.partition(":") for item in items)}


def _in_private_torch_pool() -> bool:
    """Return whether a `use_mem_pool` block is open, in which PyTorch does not retry a failure."""
    for module, name in (
        ("torch.cuda.memory", "use_mem_pool"),
        ("torch._inductor.cudagraph_trees", "_use_cuda_memory_pool_manager"),
    ):
        function = getattr(getattr(sys.modules.get(module), name, None), "__wrapped__", None)
        # An open block is a suspended generator. The count spares us a walk of the heap when there is none.
        if function is not None and sys.getrefcount(function.__code__) > 2:
            for holder in gc.get_referrers(function, function.__code__):
                if type(holder).__name__ in ("generator", "frame"):
                    return True
    return False


def _let_signal_replace_torch_error() -> None:
    """Make the wait that Ctrl-C ended raise KeyboardInterrupt, rather than "out of memory".

    Python runs a pending signal handler when it next runs bytecode. PyTorch raises from C++, so that
    would be after the job's `except KeyboardInterrupt` had been passed over. A constructor written in
    Python is bytecode in the right place.
    """

    def construct(self: BaseException, *args: object) -> None:
        RuntimeError.__init__(self, *args)

    for name in ("OutOfMemoryError", "AcceleratorError"):
        error = vars(sys.modules.get("torch._C", sys)).get(name)
        if error is not None and "__init__" not in vars(error):
            error.__init__ = construct


def _kernel_shell() -> Any:
    """Return IPython's shell if this process is a notebook's kernel, and not a fork of one. Else None."""
    global cell_numbers
    kind = getattr(sys.modules.get("ipykernel.kernelbase"), "Kernel", None)
    kernel = getattr(kind, "_instance", None)
    sender = getattr(getattr(kernel, "iopub_socket", None), "io_thread", None)
    shell = getattr(kernel, "shell", None)
    if shell is None or getattr(sender, "_master_pid", os.getpid()) != os.getpid():
        return None
    cell_numbers = getattr(shell.compile, "_filename_map", cell_numbers)
    return shell


def _stacks() -> dict[int, list[FrameType]]:
    """Return the other threads' frames, innermost first."""
    frames = sys._current_frames()
    frames.pop(_thread.get_ident())  # or a cycle through this frame would keep every thread's tensors alive
    stacks = {thread: [frame] for thread, frame in frames.items()}
    for stack in stacks.values():
        while stack[-1].f_back is not None:
            stack.append(stack[-1].f_back)
    return stacks


def _cell_line(frame: FrameType, timed_line: int) -> tuple[int, int] | None:
    """Return the frame's cell and line as the notebook numbers them, or None if it is in no cell.

    `timed_line` is the line that `%%time` is running, if it is.
    """
    path = frame.f_code.co_filename
    number = int(path.split("-")[2]) if path.startswith("<ipython-input-") else cell_numbers.get(path)
    if number is None or (shell := _kernel_shell()) is None:
        return None
    source = "".join(shell.history_manager.input_hist_raw[number : number + 1])
    code = source.lstrip()
    blank_lines = source[: len(source) - len(code)].count("\n")  # IPython drops them before it compiles
    if timed_line and code.startswith("%%time"):
        body = code.partition("\n")[2]
        return number, blank_lines + 1 + body[: len(body) - len(body.lstrip())].count("\n") + timed_line
    return number, blank_lines + frame.f_lineno


def _users_line(thread: int) -> str:
    """Return that thread's innermost line outside the standard library and installed packages.

    In a kernel, it also names the cell that has called that line.
    """
    stacks = _stacks()
    # A backward pass runs on a thread of PyTorch's, while its caller waits.
    waiting = (each for each in stacks.values() if "autograd" in each[0].f_code.co_filename)
    libraries = (os.path.dirname(os.__file__) + os.sep, "<frozen")
    is_kernel = _kernel_shell() is not None
    installed = ""  # a program that is installed itself has no such line; its innermost one will do
    innermost, innermost_cell, caller, timed_line = "", None, "", 0
    for frame in stacks.get(thread) or next(waiting, []):
        path = frame.f_code.co_filename
        line = f"{os.path.basename(path)[-(70 if is_kernel else 100) :]}:{frame.f_lineno}"
        if is_kernel and (place := _cell_line(frame, timed_line)):
            line = f"cell {place[0]}, line {place[1]}"
            if not innermost:
                innermost, innermost_cell = line, place[0]
            caller = "" if place[0] == innermost_cell else f", from {line}"
        elif is_kernel and path.startswith("<"):  # the code of a magic, such as `%%time`
            timed_line = timed_line or frame.f_lineno * path.startswith("<timed ")
        elif "-packages" + os.sep in path:
            installed = installed or line
        elif not path.startswith(libraries) and os.sep + os.path.join("elbowroom", "_") not in path:
            if not is_kernel:
                return line
            innermost = innermost or line
    return innermost + caller or installed


def _running_request() -> Any:
    """Return the message that asked the kernel for the cell which is running, if that can be seen."""
    for stack in _stacks().values():
        for frame in stack:
            if frame.f_code.co_name == "execute_request" and "ipykernel" in frame.f_code.co_filename:
                return frame.f_locals.get("parent")
    return None


def _write_to_cell(text: str) -> None:
    stream = sys.stderr
    # While a cell waits, a widget's message may have become the one to which other threads' output goes.
    set_parent, request = getattr(stream, "set_thread_parent", None), _running_request()
    if set_parent and request:
        set_parent(request)
    stream.write(text)
    _quietly(stream.flush)
    _quietly(stream.flush)  # the first only schedules the sending, and our caller may want its GIL back


def _say(text: str, where: str = "") -> None:
    """Print a message. A kernel's goes to the running cell or, if there is none, to its server's log."""
    shell, descriptor = _kernel_shell(), 2
    prefix, _, rest = text.partition(" ")
    if where and where not in text:
        text = f"{prefix} {where}: {rest}"
    if shell is not None and shell.displayhook.exec_result is not None:
        try:
            return _write_to_cell(text)
        except Exception:  # the program has closed or replaced the stream
            pass
    if shell is not None:  # it may have put a pipe in its stderr's place, which leads to the latest cell
        for stream in (sys.stderr, getattr(shell.kernel, "_stderr", None)):
            descriptor = getattr(stream, "_original_stdstream_copy", None) or descriptor
    os.write(descriptor, text.encode(errors="replace"))


def is_named_as_secret(name: str, value: str) -> bool:
    """Return whether a variable's name marks its value as a secret. MAX_TOKENS=100000 is only a count."""
    name = name.upper()
    for word in _HARMLESS_WORDS:
        name = name.replace(word, "")
    is_count = value.isdigit() and ("TOKENS" in name or "TOKEN_" in name)
    return len(value) >= 6 and not is_count and any(word in name for word in _SECRET_NAMES)


def is_secret(name: str, value: str) -> bool:
    """Return whether a variable could hold a secret, by its name or by its value.

    `elbowroom._base.secrets` builds on this. It is here because this file can import nothing of Elbowroom's.
    """
    looks_so = len(value) >= 16 and any(map(str.isdigit, value)) and not value.startswith("/")
    return is_named_as_secret(name, value) or (looks_so and not name.startswith(_SETTINGS))


def without_secrets(text: str, environ: Mapping[str, str]) -> str:
    """Return the text with `$NAME` in place of each secret variable's value."""
    for name, value in sorted(environ.items(), key=lambda item: -len(item[1])):
        if is_secret(name, value):
            text = text.replace(value, f"${name}")
    return text


def note_exception_at_exit(find_folder: Callable[[], bytes]) -> None:
    """For python.c. A standalone process learns the folder of its flight record only from its governor."""
    atexit.register(_quietly, lambda: _note_exception(find_folder))


def _note_exception(find_folder: Callable[[], bytes]) -> None:
    """Record the exception that ended the program. Reading it from `sys` leaves `excepthook` alone."""
    error = getattr(sys, "last_exc", None) or getattr(sys, "last_value", None)
    if not isinstance(error, Exception) or not (folder := os.fsdecode(find_folder())):
        return
    import time
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    text = without_secrets(text, os.environ)
    if len(text) > _MOST_TRACEBACK:
        text = f"{text[: _MOST_TRACEBACK // 2]}\n{text[-_MOST_TRACEBACK // 2 :]}"
    with open(f"{folder}/exception-{os.getpid() % NOTE_SLOTS}.v1", "wb") as note:
        note.write(f"{os.getpid()} {int(time.time() * 1000)}\n{text}".encode(errors="replace"))
    if os.path.exists(path := f"{folder}/memory-{os.getpid() % NOTE_SLOTS}.v1") and _is_evaluating(error):
        with open(path, "ab") as note:
            note.write(b"eval\n")


def _is_evaluating(error: Exception) -> bool:
    """Return whether the exception passed PyTorch models, and all of them are in evaluation mode.

    Reading a frame's variables keeps their values alive, so this waits until the program has ended.
    """
    kind, modes, traceback = sys.modules["torch.nn"].Module, set(), error.__traceback__
    while traceback:
        models = [each for each in traceback.tb_frame.f_locals.values() if issubclass(type(each), kind)]
        modes |= {each.training for each in models if any(p.requires_grad for p in each.parameters())}
        traceback = traceback.tb_next
    return modes == {False}


def _watch(descriptor: int) -> bool:
    """Arrange to record a crash (see crash.c). Return whether faulthandler is enabled."""
    import faulthandler  # built in, so from no file

    if "_ELBOWROOM_NO_POOLS" in os.environ:  # for --sanitize
        _quietly(lambda: sys.modules["cupy"].cuda.set_allocator(None))
    if descriptor >= 0:
        faulthandler.register(SPARE_SIGNAL, descriptor, all_threads=True)
    return faulthandler.is_enabled()


def serve(request: HelperRequest, message: bytes = b"") -> HelperReply | None:
    """Carry out one request of the shim's. Return None once the interpreter has begun to shut down."""
    if not _serving.acquire(False):
        return None
    try:
        op, reply = request.op, HelperReply()
        # PyTorch's setting is changed only for a process that has run short, or has something else to empty.
        if (request.thread and op not in (OP_WHERE, OP_SAY)) or (
            op == OP_PREPARE and (_callbacks() or {"cupy", "numba.cuda"} & sys.modules.keys())
        ):
            _quietly(unlock_torch)
        if op == OP_CHECK_PRIVATE_POOL:
            reply.in_private_pool = _in_private_torch_pool()
        elif op == OP_INTERRUPTED:
            _let_signal_replace_torch_error()
        elif op == OP_PACK_TORCH:
            _quietly(lambda: _turn_on_in_torch("expandable_segments"))
        elif op == OP_RECLAIM:
            reply.has_next_stage = _reclaim(request.stage, request.allowed)
        elif op == OP_WATCH:
            reply.has_faulthandler = _watch(request.stacks_fd)
        elif op == OP_MEASURE:
            _measure(request.gpu, request.allowed, reply)
        elif op == OP_TRACE_CUPY:
            _quietly(_trace_cupy)
        if request.thread:
            reply.where = _users_line(request.thread).encode(errors="replace")
        if message:
            _say(message.decode(errors="replace"), reply.where.decode())
        reply.is_kernel = _kernel_shell() is not None
        reply.torch_unlocks = bool(_torch_unlocks)
        return reply
    finally:
        _serving.release()
