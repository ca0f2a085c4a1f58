"""Boxes drawn on images."""

import numpy as np
import pytest
from PIL import Image

from daod.reporting.drawing import caption


def ink(corner):
    image = Image.new("RGB", (192, 128))
    caption(image, corner, "triangle 0.98", (255, 255, 255))
    return np.asarray(image).sum()


@pytest.mark.parametrize("corner", [(180, 60), (60, 0), (191, 0)])
def test_a_caption_at_an_edge_of_the_image_is_whole(corner):
    assert ink(corner) == pytest.approx(ink((60, 60)), rel=0.02)
