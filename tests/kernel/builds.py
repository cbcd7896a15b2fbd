"""Compiling the kernel into a test's own program."""

import subprocess
from pathlib import Path

from streamckpt.format.codec import build

HERE = Path(__file__).parent
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-Wno-psabi"]
# The code for vectors of 64 bytes, with plain C in the place of AVX-512.
MODELLED_AVX512 = ["-DKERNEL_AVX512", f"-I{HERE / 'model'}"]


def compile_program(compiler, flags, main, folder):
    """`main` includes chunks.c, to have its structs."""
    sources = [source for source in build.SOURCES if source.name != "chunks.c"]
    program = folder / "program"
    command = [compiler, *WARNINGS, *flags, f"-I{build.FOLDER / 'c'}", HERE / main, *sources, "-o", program]
    subprocess.run(command, check=True)
    return program
