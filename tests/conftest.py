import shutil

import pytest
import torch

import kdcache
from tests.support import build, make_images, make_stripes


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


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    """Data that has to be learnt, a teacher that has learnt it imperfectly, and its cache."""
    home = tmp_path_factory.mktemp("stripes")
    make_stripes(home / "data/train", 240)
    make_stripes(home / "data/val", 150, seed=1)
    options = {"augment": "shift", "device": "cpu"}
    kdcache.train("convnet-8", home / "data", home / "teacher", epochs=12, lr=0.01, **options)
    kdcache.build_cache(
        home / "teacher", home / "data", home / "cache", views=4, feature="block2", **options
    )
    return home


@pytest.fixture
def images(shared, tmp_path):
    return shutil.copytree(shared / "images", tmp_path / "images")


@pytest.fixture
def cache(shared):
    return shared / "cache"
