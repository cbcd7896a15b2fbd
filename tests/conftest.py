import contextlib
import gc
import json
import os
import secrets
import signal
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from hypothesis import settings

from streamckpt import cli
from streamckpt.sidecar import launch
from tests.support import mockfs, s3server, sidecars

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)

for name in [name for name in os.environ if name.startswith(("AWS_", "STREAMCKPT_"))]:
    del os.environ[name]
os.environ.update(s3server.ENVIRONMENT, OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_itemcollected(item):
    if item.get_closest_marker("cuda") and item.path.parent.name != "gpu":
        raise pytest.UsageError(f"{item.nodeid} must be in tests/gpu, which is what the GPU check runs")


def pytest_collection_finish():
    gc.freeze()  # Or each collection would walk all of torch.


def pytest_generate_tests(metafunc):
    if "mode" in metafunc.fixturenames:
        modes = ["thread"] if metafunc.definition.get_closest_marker("thread_only") else ["thread", "sidecar"]
        metafunc.parametrize("mode", modes, indirect=True)


@pytest.fixture(scope="session")
def common_sidecar():
    with sidecars.sidecar() as made:
        yield made.start("--retain-memory", "200MB")


@pytest.fixture
def mode(request, monkeypatch):
    """Who writes the saves of a test, which needs to know nothing of it."""
    with contextlib.ExitStack() as stack:
        if request.param == "sidecar" and request.node.get_closest_marker("hooks_storage"):
            monkeypatch.setenv(sidecars.EMBEDDED, "1")
            monkeypatch.setenv("STREAMCKPT_DAEMON", stack.enter_context(sidecars.embedded()))
        elif request.param == "sidecar":
            monkeypatch.setenv("STREAMCKPT_DAEMON", request.getfixturevalue("common_sidecar").socket)
        yield request.param


@pytest.fixture
def new_sidecar():
    with contextlib.ExitStack() as stack:
        yield lambda: stack.enter_context(sidecars.sidecar())


@pytest.fixture
def runtime_folder(monkeypatch):
    """Where daemon=True looks, so that it finds no sidecar but the test's own."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        yield Path(folder)
        if left := sidecars.status(launch.default_address().path):
            os.kill(left["pid"], signal.SIGKILL)


@pytest.fixture
def sidecar(new_sidecar):
    return new_sidecar().start()


@pytest.fixture(scope="session")
def s3_server():
    with s3server.running() as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


@pytest.fixture
def s3_run(s3_server):
    return f"s3://{s3server.BUCKET}/{secrets.token_hex(4)}/run"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def disk_or_s3(request, run):
    return str(run) if request.param == "disk" else request.getfixturevalue("s3_run")


@pytest.fixture(params=["disk", "s3", "memory", mockfs.PROTOCOL, mockfs.ASYNC_PROTOCOL])
def any_url(request, run):
    if request.param == "s3":
        return request.getfixturevalue("s3_run")
    return str(run) if request.param == "disk" else f"{request.param}://{run}"


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


@pytest.fixture
def call(monkeypatch, capsys):
    """Runs the command line in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["streamckpt", *map(str, arguments)])
        monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
        capsys.readouterr()  # What other libraries have printed so far.
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return Result(ended.value.code, *capsys.readouterr())

    return run
