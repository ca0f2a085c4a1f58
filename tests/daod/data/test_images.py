import numpy as np
import pytest
from PIL import ExifTags, Image

from daod.data import open_dataset
from daod.data.images import read_image
from daod.detector.inputs import as_tensor
from daod.errors import DaodError
from tests import trees


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_d5_exif_orientation(suffix, tmp_path):
    stored, exif = Image.new("RGB", (40, 20)), Image.Exif()
    stored.paste("white", (0, 0, 10, 10))
    exif[ExifTags.Base.Orientation] = 6
    stored.save(path := tmp_path / f"a.{suffix}", exif=exif, quality=100)
    (sample,) = open_dataset(tmp_path).samples
    assert (sample.width, sample.height) == (20, 40)
    rows, columns = (as_tensor(read_image(path), (20, 40))[0] > 127).nonzero().T
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == [10, 0, 20, 10]
    trees.write(tmp_path / "a.xml", trees.voc_text([], size=(40, 20)))
    with pytest.raises(DaodError, match=r"a\.xml: states 40×20 .* 20×40 when upright"):
        open_dataset(tmp_path)


def test_d6_sixteen_bit_grey(tmp_path):
    Image.fromarray(np.array([[0, 257, 32896, 65535]], np.uint16)).save(tmp_path / "a.png")
    assert np.asarray(read_image(tmp_path / "a.png"))[0].T.tolist() == [[0, 1, 128, 255]] * 3


@pytest.mark.parametrize(
    ("mode", "stored", "suffix", "seen"),
    [
        ("CMYK", (0, 255, 255, 0), "jpg", (255, 0, 0)),
        ("L", 90, "png", (90, 90, 90)),
        ("P", (0, 0, 255), "png", (0, 0, 255)),
        ("RGBA", (1, 2, 3, 255), "png", (1, 2, 3)),
    ],
)
def test_d7_every_mode_gives_three_channels(mode, stored, suffix, seen, tmp_path):
    Image.new(mode, (8, 8), stored).save(path := tmp_path / f"a.{suffix}")
    assert as_tensor(read_image(path), (8, 8))[:, 0, 0].tolist() == pytest.approx(seen, abs=2)
