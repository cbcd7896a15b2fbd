import functools

import pytest

from tests.job.snapshots import training


@pytest.fixture(scope="session")
def unbroken():
    return functools.cache(training.unbroken)


@pytest.fixture
def url(disk_or_s3):
    return disk_or_s3


@pytest.fixture
def start_nodes(new_sidecar):
    """Starts so many sidecars. By default they rescue nothing unasked, so a test decides what happens next."""

    def start(count, *options, rescue_after=training.NEVER):
        return [new_sidecar().start("--rescue-after", rescue_after, *options) for _ in range(count)]

    return start


@pytest.fixture
def node(start_nodes):
    return start_nodes(1)[0]
