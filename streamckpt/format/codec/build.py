"""Compiling the C kernel, once for each instruction set that this kind of processor may have.

The package's build runs this file by itself, so it imports nothing but the standard library.
"""

from __future__ import annotations

import os
import platform
import shlex
import subprocess
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = sorted(FOLDER.glob("c/*.c"))

_AVX2 = ["-mavx2", "-mbmi", "-mbmi2", "-mpopcnt"]
# The compiler's flags for each build, from the fastest down. `can_run` in chunks.c asks for the same features.
FLAGS = {
    "avx512": ["-DKERNEL_AVX512", *_AVX2, "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mavx512vbmi2"],
    "avx2": ["-DKERNEL_AVX2", *_AVX2],
    "neon": ["-DKERNEL_NEON"],
    "portable": [],
}
_BUILDS_BY_MACHINE = {"x86_64": ["avx512", "avx2"], "aarch64": ["neon"], "arm64": ["neon"]}


def library_path(name: str) -> Path:
    """Where the build of that name lies."""
    return FOLDER / f"libkernel-{name}.so"


def build_all() -> tuple[list[Path], list[str]]:
    """Compiles what it can with $CC or cc. Returns the libraries, and a line for each build that failed."""
    for stale in FOLDER.glob("*.so"):
        stale.unlink()
    compiler = shlex.split(os.environ.get("CC") or "cc")
    common_flags = ["-O3", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-semantic-interposition"]
    libraries = []
    failures = []
    for name in [*_BUILDS_BY_MACHINE.get(platform.machine(), []), "portable"]:
        path = library_path(name)
        unfinished = path.with_name(f"unfinished-{path.name}")  # To load half a library would crash the process.
        try:
            subprocess.run([*compiler, *common_flags, *FLAGS[name], *SOURCES, "-o", unfinished], check=True)
            unfinished.replace(path)
        except (OSError, subprocess.CalledProcessError):
            failures.append(f"{compiler[0]} could not build the {name} kernel.")
        else:
            libraries.append(path)
    return libraries, failures
