import gc
import os

import pytest
import torch


def pytest_collection_finish():
    gc.freeze()  # else each full collection takes half a second to walk what the frameworks have imported


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        assert "cuda" not in os.environ.get("CONVSTEP_REQUIRE", "").lower(), "CONVSTEP_REQUIRE names cuda"
        pytest.skip("no CUDA device")
    return request.param


@pytest.fixture
def cuda(device):
    if device != "cuda":
        pytest.skip("for CUDA alone")
    return device


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
