import os
import secrets

import pytest
import torch
from hypothesis import settings

from tests.support import mockfs, s3server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)

for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(s3server.ENVIRONMENT, OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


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


@pytest.fixture(params=["disk", "s3"])
def disk_or_s3(request, run):
    return str(run) if request.param == "disk" else request.getfixturevalue("s3_run")


@pytest.fixture(params=["disk", "s3", "memory", mockfs.PROTOCOL, mockfs.ASYNC_PROTOCOL])
def any_url(request, run):
    if request.param == "s3":
        return request.getfixturevalue("s3_run")
    return str(run) if request.param == "disk" else f"{request.param}://{run}"
