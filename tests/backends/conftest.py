import pytest

from tests.support import BACKENDS


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param
