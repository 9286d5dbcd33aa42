"""With no argument, lists the frameworks that are installed; with one's name, describes it.

It runs as a file in the user's own Python, 3.8 or later, which need not have Elbowroom. It makes no context.
"""

from __future__ import annotations

import os
import sys

if __name__ == "__main__":  # its neighbours must not be taken for modules
    sys.path[:] = [each for each in sys.path if each != os.path.dirname(__file__)]

import importlib
import importlib.metadata
import importlib.util
import json
import re
import traceback
import warnings
from collections.abc import Iterator
from typing import Any


def _numbers(version: object) -> list[int] | None:
    return [int(part) for part in re.findall(r"\d+", str(version))[:2]] or None


def _packages(pattern: str) -> dict[str, str]:
    found = {}
    for package in importlib.metadata.distributions():
        name = (package.metadata["Name"] or "").lower().replace("_", "-")
        if re.fullmatch(pattern, name):
            found[name] = package.version
    return found


def _torch(torch: Any) -> Iterator[dict[str, object]]:
    yield {"has_cuda": bool(torch.version.cuda), "cuda": _numbers(torch.version.cuda)}
    if torch.version.cuda:
        # The public get_arch_list() is empty whenever CUDA does not start, which is when it is wanted.
        flags = getattr(torch._C, "_cuda_getArchFlags", str)()
        yield {"architectures": (flags or "").split()}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        yield {"devices": count, "error": str(caught[0].message) if caught and not count else None}


def _cupy(cupy: Any) -> Iterator[dict[str, object]]:
    if len(builds := _packages(r"cupy(-cuda\w+)?")) > 1:
        yield {"conflict": f"{' and '.join(sorted(builds))} are installed over each other"}
    yield {"has_cuda": not cupy.cuda.runtime.is_hip}
    if not cupy.cuda.runtime.is_hip:
        version = cupy.cuda.driver.get_build_version()
        yield {"cuda": [version // 1000, version % 1000 // 10]}
        yield {"devices": cupy.cuda.runtime.getDeviceCount()}
        cupy.cuda.nvrtc.getVersion()  # it compiles every kernel with this, and loads it only then


def _jax(jax: Any) -> Iterator[dict[str, object]]:
    """Asking for its devices would make a context on each."""
    library = _packages("jaxlib").get("jaxlib", "")
    plugins = _packages(r"jax-cuda\d+-plugin")
    major = re.search(r"cuda(\d+)", " ".join([*plugins, library]))
    yield {"has_cuda": bool(major), "cuda": [int(major[1])] if major else None}
    if len(plugins) > 1:
        yield {"conflict": f"{' and '.join(sorted(plugins))} are both installed"}
    for name, version in plugins.items():
        if _numbers(version) != _numbers(library):
            yield {"conflict": f"{name} {version} does not go with jaxlib {library}"}


def _tensorflow(tensorflow: Any) -> Iterator[dict[str, object]]:
    build = tensorflow.sysconfig.get_build_info()
    yield {"has_cuda": bool(build.get("is_cuda_build")), "cuda": _numbers(build.get("cuda_version"))}
    if build.get("is_cuda_build"):
        yield {"architectures": list(build.get("cuda_compute_capabilities", ()))}
        yield {"devices": len(tensorflow.config.list_physical_devices("GPU"))}


_FRAMEWORKS = {
    "PyTorch": ("torch", _torch),
    "CuPy": ("cupy", _cupy),
    "JAX": ("jax", _jax),
    "TensorFlow": ("tensorflow", _tensorflow),
}


def _is_installed(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    return bool(spec and spec.origin)  # an uninstall may leave an empty folder


def probe(name: str | None = None) -> Iterator[dict[str, object]]:
    if name is None:
        yield {"installed": [name for name, (module, _) in _FRAMEWORKS.items() if _is_installed(module)]}
        return
    module, describe = _FRAMEWORKS[name]
    try:
        framework = importlib.import_module(module)
        yield {"version": str(framework.__version__)}
        yield from describe(framework)
    except Exception as error:
        yield {"error": "".join(traceback.format_exception_only(type(error), error))}


if __name__ == "__main__":
    for facts in probe(*sys.argv[1:]):
        print(f"elbowroom-fact:{json.dumps(facts)}", flush=True)
    os._exit(0)
