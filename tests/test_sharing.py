import numpy as np
import pytest

from kdcache.sharing import SharedArray


def test_an_array_may_be_larger_than_the_limit_on_files():
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    try:
        values = SharedArray((4 << 20,), np.dtype("uint8")).values
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    values[-1] = 7
    assert values.sum() == 7
