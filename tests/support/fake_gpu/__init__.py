"""Builds stand-ins for NVIDIA's driver and libraries, and describes a GPU to them."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

GIB = 2**30
_HERE = Path(__file__).parent
_MODES = {"default": 0, "prohibited": 2, "exclusive": 3}
# The runtime's headers expect these from the compiler's own.
_MACROS = """
#define __device_builtin__
#define __host__
#define __device__
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#define CUDARTAPI
#define CUDART_CB
"""


@dataclass(frozen=True)
class Gpu:
    name: str = "RTX 3090"
    capability: int = 86
    gib: float = 24
    cuda: int = 13000
    """The driver's version, as `cuDriverGetVersion` gives it."""
    mode: str = "default"
    count: int = 1


GPUS = [
    Gpu("T4", 75, 15),
    Gpu("V100", 70, 16),
    Gpu("RTX 3090", 86, 24),
    Gpu("A100", 80, 40),
    Gpu("H100", 90, 80),
    Gpu("RTX 5090", 120, 32),
]


def build_driver(folder):
    _compile(folder / "libcuda.so.1", _HERE / "driver.c", "-Wl,-soname,libcuda.so.1")
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    (folder / "processes").mkdir()
    return folder


def variables(driver, gpu, **further):
    """Those under which a process finds this GPU. `further` are other FAKE_GPU_* settings."""
    settings = {
        "folder": driver / "processes",
        "name": gpu.name,
        "capability": gpu.capability,
        "bytes": int(gpu.gib * GIB),
        "cuda": gpu.cuda,
        "mode": _MODES[gpu.mode],
        "count": gpu.count,
    }
    named = {f"FAKE_GPU_{name.upper()}": str(x) for name, x in (settings | further).items()}
    return named | {"LD_LIBRARY_PATH": str(driver)}


def build_libraries(folder, driver, environment, binary):
    """The value of LD_PRELOAD under which that framework's CUDA library runs without a GPU."""
    (nvidia,) = environment.folder.glob("venv/lib/*/site-packages/nvidia")
    (header,) = nvidia.glob("*/include/driver_types.h")
    (cudnn,) = nvidia.glob("cudnn/lib/libcudnn.so.?")
    (folder / "crt").mkdir()
    (folder / "crt" / "host_defines.h").write_text(_MACROS)
    wanted = _symbols(binary, "--undefined-only", r"_*cu(?!dnn)(da|blas|rand|fft|solver|[A-Z])")
    own = _symbols(driver / "libcuda.so.1", "--defined-only", "cu")
    runtime = folder / "runtime.so"
    flags = f"-I{folder}", f"-I{header.parent}", driver / "libcuda.so.1"
    _compile(runtime, _HERE / "runtime.c", _succeeding(folder / "rest.c", wanted - own), *flags)
    stubs = _succeeding(folder / "rest_of_cudnn.c", _symbols(cudnn, "--defined-only", "cudnn"))
    version = {"8": 8906, "9": 91002}[cudnn.name[-1]]
    flags = f"-DVERSION={version}", f"-Wl,-soname,{cudnn.name},--default-symver"
    _compile(folder / cudnn.name, _HERE / "cudnn.c", stubs, *flags)
    return f"{runtime}:{folder / cudnn.name}"


def _symbols(library, which, prefix):
    listing = subprocess.run(
        ["nm", "-D", which, library], capture_output=True, text=True, check=True
    )
    names = (line.split()[-1].partition("@")[0] for line in listing.stdout.splitlines())
    return {name for name in names if re.match(prefix, name)}


def _succeeding(path, names):
    """A source file of functions that do nothing, and give way to those that are written out."""
    lines = ["#include <stdlib.h>"]
    for name in sorted(names):
        makes = re.fullmatch(r"cudnnCreate\w+Descriptor", name)
        body = "*first = calloc(1, 256); return 0;" if makes else "return 0;"
        lines.append(f"__attribute__((weak)) long {name}(void **first) {{ {body} }}")
    path.write_text("\n".join(lines))
    return path


def _compile(library, *arguments):
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", "-o", library, *arguments], check=True)
