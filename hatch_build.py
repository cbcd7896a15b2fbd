"""Builds the codec's C kernel if there is a compiler. Without it the package works the same, but more slowly."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "streamckpt/format/codec"


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build_all = runpy.run_path(str(Path(self.root, FOLDER, "build.py")))["build_all"]
        libraries, failures = build_all()
        for failure in failures:
            self.app.display_warning(f"{failure} A slower one, or NumPy, will do its work.")
        if libraries:
            build_data["artifacts"] += [f"/{FOLDER}/{library.name}" for library in libraries]
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
