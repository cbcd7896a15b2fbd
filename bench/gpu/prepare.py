"""The check's first parts: unpack the wheels, describe the machine, and build the kernel."""

import json
import os
import platform
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path


def build_kernel(tree):
    """Builds the codec's kernel beside its source, in a tree of any commit."""
    build_script = Path(tree, "streamckpt/format/codec/build.py")
    if build_script.exists():
        runpy.run_path(str(build_script))["build_all"]()
        return
    (source,) = Path(tree, "streamckpt").rglob("planes.c")  # The first release has this one file.
    compiler = shlex.split(os.environ.get("CC") or "cc")
    subprocess.run([*compiler, "-O3", "-shared", "-fPIC", source, "-o", source.with_name("libplanes.so")], check=True)


def unpack(wheels, site):
    """A wheel is a zip file, so this needs no pip, and changes nothing that is installed."""
    version, machine = "{}.{}".format(*sys.version_info), platform.machine()
    found = sorted(Path(wheels).glob("*.whl"))
    print(f"{len(found)} wheels" if found else "No wheels, so the installed packages must do. See `make gpu-wheels`.")
    for wheel in found:
        *_, abi, system = wheel.stem.split("-")
        fits_python = not re.fullmatch(r"cp\d+", abi) or abi == "cp" + version.replace(".", "")
        if not fits_python or not (system == "any" or machine in system):
            sys.exit(
                f"{wheel.name} is for another machine. Run: make gpu-wheels GPU_PYTHON={version} GPU_ARCH={machine}"
            )
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)


def describe():
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {
        "gpus": [torch.cuda.get_device_name(index) for index in range(count)],
        "cores": len(os.sched_getaffinity(0)),
        "shared memory": shutil.disk_usage("/dev/shm").free,  # Tuned DCP stages the whole state there.
        "torch": torch.__version__,
        "python": platform.python_version(),
    }


def main():
    step, *arguments = sys.argv[1:]
    if step == "wheels":
        unpack(*arguments)
    elif step == "machine":
        Path(arguments[0]).write_text(json.dumps(describe()))
    else:
        build_kernel(".")
        from streamckpt.format.codec import kernel

        if not kernel.in_use:
            sys.exit("The kernel was not built, or does not load.")
        print(f"The {kernel.in_use.name} kernel is in use.")


if __name__ == "__main__":
    main()
