"""What is drawn over an image leaves something to see."""

import numpy as np
import pytest
import torch
from PIL import Image

from kdcache.inputs.image.pictures import with_heat
from kdcache.tasks.common.drawing import colour, with_boxes


def test_nearly_even_attention_shows_where_it_is_greatest():
    drawn = with_heat(Image.new("RGB", (2, 1)), torch.tensor([[1.0, 1.01]]))
    assert np.asarray(drawn)[0, :, 0].tolist() == [0, 178]


@pytest.mark.parametrize("top", [0, 30])
def test_a_caption_does_not_hide_a_small_object(top):
    box = ((10, top, 20, top + 10), 1, "platelet")
    drawn = np.asarray(with_boxes(Image.new("RGB", (64, 64)), [box]))
    assert not drawn[top + 1 : top + 10, 11:20].any()
    assert (drawn[:, 21:] == colour(1)).all(2).any()
