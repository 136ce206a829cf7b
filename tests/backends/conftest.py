import pytest

from common.backend.interface import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
