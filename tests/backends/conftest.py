import pytest

from common.training.backend import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
