"""Against the real torchtitan. `make test-torchtitan` installs it, with the torch that it needs, and runs these."""

import pytest

from tests.support import forks
from tests.torchtitan import jobs, recipes

forks.preload(
    jobs.__name__,
    "torch._inductor.compile_fx",
    "torch._inductor.fx_passes.post_grad",
    "torch.utils.cpp_extension",
)


@pytest.fixture(scope="session")
def assets(tmp_path_factory):
    return recipes.write_assets(tmp_path_factory.mktemp("torchtitan") / "assets")


@pytest.fixture(scope="session")
def unbroken(assets, tmp_path_factory):
    """The default job on two ranks, with no checkpoints at all."""
    return jobs.train(2, assets, tmp_path_factory.mktemp("unbroken"), None)
