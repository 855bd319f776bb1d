import pytest
import torch


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["real", "fake", "symbolic"])
def mode(request):
    return request.param
