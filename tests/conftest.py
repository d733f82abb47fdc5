import shutil

import pytest
import torch

from tests.support import build, make_images


def pytest_configure():
    torch.set_num_threads(1)  # the models are tiny, and the tests run side by side


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """Images and their cache, which no test may change."""
    home = tmp_path_factory.mktemp("shared")
    features = ["stem", "body", "body:attention", "penultimate:pooled"]
    build(make_images(home / "images"), home / "cache", views=2, feature=features)
    return home


@pytest.fixture
def images(shared, tmp_path):
    return shutil.copytree(shared / "images", tmp_path / "images")


@pytest.fixture
def cache(shared):
    return shared / "cache"
