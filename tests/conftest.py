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
def private_code_cache(tmp_path_factory):
    os.environ["SPLICE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
