"""Real models from the Hugging Face hub. Tests run offline, so a process of its own puts one into the cache first."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

_DOWNLOAD = """
import sys, huggingface_hub
wanted = ["*.json", "*.txt", "model.safetensors"]
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=wanted, ignore_patterns="*/*"))
"""


def download(name):
    """Returns the model's folder in the cache. If the hub does not serve it, the test is skipped."""
    online = os.environ | {"HF_HUB_OFFLINE": "0"}
    result = subprocess.run([sys.executable, "-c", _DOWNLOAD, name], env=online, capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"{name} cannot be downloaded: {result.stderr[-300:]}")
    return Path(result.stdout.splitlines()[-1])
