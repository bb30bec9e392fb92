import os
import sys

import pytest
import torch
from hypothesis import settings

os.environ["OMP_NUM_THREADS"] = "1"  # for child processes: equal weights need equal thread counts
torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))  # module:Id and a script's copy add to it
    torch.set_flush_denormal(
        False
    )  # a script's command line turns it on, and hypothesis refuses to draw floats then
    torch.set_float32_matmul_precision("highest")
    torch.manual_seed(0)
