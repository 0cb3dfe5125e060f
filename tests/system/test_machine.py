import os
import sys
from types import SimpleNamespace

import pytest

from splice.system import machine


@pytest.mark.parametrize(
    ("logical", "physical", "affinity", "want"),
    [(16, 8, None, 8), (16, 8, 16, 8), (16, 8, 3, 3), (4, None, None, 4), (192, 96, 64, 96)],
)
def test_off_linux_the_default_thread_count_is_of_physical_cores(monkeypatch, logical, physical, affinity, want):
    counts = {True: logical, False: physical}
    process = SimpleNamespace(cpu_affinity=lambda: list(range(affinity))) if affinity else object()
    psutil = SimpleNamespace(cpu_count=lambda logical: counts[logical], Process=lambda: process)
    monkeypatch.setitem(sys.modules, "psutil", psutil)
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="win32" if affinity else "darwin"))
    monkeypatch.setattr(os, "cpu_count", lambda: logical)
    assert machine.usable_cores() == want
