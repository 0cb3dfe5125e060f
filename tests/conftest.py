import gc
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Tests run side by side, so a library's thread that spins while it waits takes another test's core.
os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_THREAD_TIMEOUT="4")

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")


@pytest.fixture(scope="session", autouse=True)
def private_code_cache(request, tmp_path_factory):
    """A cache that starts empty. Parallel workers share it, so that each routine is compiled once."""
    own = tmp_path_factory.getbasetemp()
    whole_run = own.parent if hasattr(request.config, "workerinput") else own
    os.environ["SPLICE_CACHE_DIR"] = str(whole_run / "cache")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Hide what exists so far from the garbage collector.

    Closing a session collects, and a walk through all the imported libraries would take longer than most tests.
    """
    gc.collect()
    gc.freeze()
