import pytest
import torch
from torchvision.transforms.v2 import functional as stock

from daod.detector.structures import full_canvas
from daod.loading import transforms


def test_the_colour_matrix_is_torchvisions_jitter_and_permutation():
    pixels = 80 + 60 * torch.rand(1, 3, 9, 11)  # far enough from 0 and 255 that nothing is clipped on the way
    wanted = stock.adjust_saturation(stock.adjust_contrast(stock.adjust_brightness(pixels / 255, 1.2), 0.7), 1.3)
    factors = torch.tensor([1.2, 0.7, 1.3]).view(3, 1, 1, 1)
    found = transforms.Recolour().jitter(pixels, pixels.mean((2, 3))[..., None], factors, torch.eye(3)[None, [2, 0, 1]])
    torch.testing.assert_close(found, 255 * wanted[:, [2, 0, 1]], atol=0.05, rtol=0)


def test_each_image_gets_torchvisions_blur_of_its_own_deviation():
    pixels, sigmas = 255 * torch.rand(2, 3, 12, 15), torch.tensor([0.1, 1.4])
    found = transforms.Recolour().blur(pixels, sigmas.view(2, 1, 1))
    torch.testing.assert_close(found[0], pixels[0])
    torch.testing.assert_close(found[1, :, 2:-2, 2:-2], stock.gaussian_blur(pixels[1], 5, 1.4)[:, 2:-2, 2:-2])


def test_each_change_comes_with_its_chance():
    pixels = (60 + 130 * torch.rand(1, 3, 4, 6)).expand(4000, -1, -1, -1)
    found = transforms.Recolour()(full_canvas(pixels))
    unchanged = (found - pixels).abs().amax((1, 2, 3)) < 0.01
    grey = (found - found[:, :1]).abs().amax((1, 2, 3)) < 0.01
    # One of the six orders of the channels is their own, and the weakest tenth of the blurs cannot be seen.
    assert unchanged.float().mean() == pytest.approx(0.2 * (1 - 0.1 * 5 / 6) * 0.9 * (1 - 0.3 * 0.9), abs=0.02)
    assert grey.float().mean() == pytest.approx(0.1, abs=0.02)


def test_half_the_images_lose_a_rectangle_inside_their_own_part_of_the_canvas():
    found = transforms.erase_rectangle(torch.zeros(600, 3, 100, 150), torch.tensor([[80, 100]] * 600))
    shares = (found[:, 0] == transforms.GREY).sum((1, 2)) / 8000
    assert (shares > 0).float().mean() == pytest.approx(0.5, abs=0.07)
    assert (shares[shares > 0].min(), shares.max()) == pytest.approx((0.01, 0.08), abs=0.006)
    assert not found[:, :, 80:].any()
    assert not found[..., 100:].any()


def test_whole_blocks_are_masked():
    hidden = transforms.mask_blocks(torch.zeros(50, 3, 40, 70), 16, 0.3) == transforms.GREY
    corners = hidden[:, :, ::16, ::16]
    assert torch.equal(hidden, corners.repeat_interleave(16, 2).repeat_interleave(16, 3)[..., :40, :70])
    assert corners.float().mean() == pytest.approx(0.3, abs=0.06)


def test_matching_histograms_gives_each_level_the_references_level_of_the_same_rank():
    image, reference = torch.tensor([200, 0, 9, 9]), torch.tensor([120, 100, 110, 110] * 2)
    own, wanted = ((values.bincount(minlength=256) / len(values)).expand(1, 3, -1) for values in (image, reference))
    found = transforms.look_up(image.expand(1, 3, 1, -1), transforms.histogram_tables(own, wanted))
    assert found[0, 0, 0].tolist() == [120, 100, 110, 110]


def test_only_grey_images_are_inverted():
    colour = 255 * torch.rand(1, 3, 4, 4)
    grey = colour[:, :1].expand_as(colour)
    assert torch.equal(transforms.invert_grey(torch.cat([colour, grey]), chance=1), torch.cat([colour, 255 - grey]))
    assert torch.equal(transforms.invert_grey(grey, chance=0), grey)
