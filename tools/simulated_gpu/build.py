"""Compiles the native library for this interpreter's torch, once, and loads it."""

import ctypes
import fcntl
import functools
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("native")


class BuildError(RuntimeError):
    def __init__(self, reason):
        super().__init__(f"The simulated GPU cannot be built here: {reason}")


def torch_folder():
    # Found without importing torch, which must wait until the library is loaded.
    return Path(importlib.metadata.distribution("torch").locate_file("torch"))


def library():
    version = importlib.metadata.version("torch")
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir())))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simulated-gpu")
    built = cache / f"{version}-{digest.hexdigest()[:16]}.so"
    if not built.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with open(cache / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Processes that start together compile only once.
            if not built.exists():
                _compile(built.with_suffix(".partial")).rename(built)
    return built


def _compile(output):
    torch, compiler = torch_folder(), os.environ.get("CXX", "g++")
    if sys.platform != "linux":
        raise BuildError("it needs Linux.")
    if (torch / "lib" / "libtorch_cuda.so").exists():
        raise BuildError(
            "it needs the CPU build of torch, and this is a CUDA build. Install torch from "
            "https://download.pytorch.org/whl/cpu, or run `make test-gpu` on real devices."
        )
    if shutil.which(compiler) is None:
        raise BuildError(f"there is no {compiler}. Install g++, or name a C++20 compiler in CXX.")
    print("Building the simulated GPU, which takes about a minute.", file=sys.stderr, flush=True)
    command = [compiler, "-std=c++20", "-DNDEBUG", "-shared", "-fPIC"]
    command += ["-fvisibility-inlines-hidden", "-isystem", torch / "include"]
    command += [SOURCES / "library.cpp", "-L", torch / "lib", "-lc10", "-ltorch_cpu", "-o", output]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(f"{compiler} failed. It is written for torch 2.13.\n{done.stderr[-4000:]}")
    return output


@functools.cache
def load():
    for name in ("libtorch_global_deps.so", "libc10.so", "libtorch_cpu.so"):
        ctypes.CDLL(torch_folder() / "lib" / name)
    return ctypes.CDLL(library())
