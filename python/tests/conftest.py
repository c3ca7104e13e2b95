import gc
import os
import sys

import pytest


def pytest_collection_finish():
    # What the tests have imported stays for good, and an export makes millions of objects that are no garbage.
    gc.freeze()
    gc.set_threshold(100_000)
    if ranks := sys.modules.get("ranks"):
        ranks.launcher()


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    """Captures are cached for one run of the tests, and never in the user's folder."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDWISE_CACHE", str(shared / "captures"))
        yield
