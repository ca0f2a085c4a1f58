import shutil
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from daod import DaodError
from daod.data import open_dataset, read_dataset, read_image, read_video
from daod.data.checks import describe
from daod.data.thinning import thinned
from daod.data.videos import Frame
from tests import trees
from tests.videos import lossless_video, scene, write_video

SCENES = [scene(seed) for seed in range(30)]


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DAOD_CACHE", str(tmp_path_factory.mktemp("cache")))


def difference(first, second):
    return np.abs(np.asarray(first, float) - second).mean()


@pytest.mark.parametrize(
    ("name", "codec"),
    [*((f"a.{suffix}", "libx264") for suffix in ("mp4", "MOV", "mkv", "ts", "avi")), ("a.avi", "mpeg4")],
)
def test_frames_come_in_order_with_their_times(name, codec, tmp_path):
    path = write_video(tmp_path / name, SCENES, Fraction(30000, 1001), codec)
    frames = list(read_video(path))
    assert [frame.number for frame in frames] == list(range(30))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(30) * 1.001 / 30, abs=1e-3)
    assert max(difference(frame.pixels, wanted) for frame, wanted in zip(frames, SCENES, strict=True)) < 15
    assert [(frame.number, frame.time) for frame in read_video(path, start=28)] == [
        (frame.number, frame.time) for frame in frames[28:]
    ]


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_a_video_is_turned_as_a_player_shows_it(turns, mirrored, tmp_path):
    def prepare(stream):
        stream.set_display_rotation(90 * turns, hflip=mirrored)  # counter-clockwise, and then the mirror

    (frame,) = read_video(write_video(tmp_path / "phone.mp4", SCENES[:1], prepare=prepare))
    turned = np.rot90(SCENES[0], turns)
    assert difference(frame.pixels, np.fliplr(turned) if mirrored else turned) < 4


@pytest.mark.parametrize(("codec", "pixel_format"), [("libx264", "yuvj420p"), ("libx264", "yuv420p10le")])
def test_full_range_and_deep_colour_keep_their_levels(codec, pixel_format, tmp_path):
    (frame,) = read_video(write_video(tmp_path / "a.mkv", SCENES[:1], codec=codec, pixel_format=pixel_format))
    assert difference(frame.pixels, SCENES[0]) < 4


def test_deep_grey_is_stretched_as_an_image_is(tmp_path):
    thermal = SCENES[0][..., 0].astype(np.uint16) * 3 + 7000
    Image.fromarray(thermal).save(tmp_path / "a.png")
    (frame,) = read_video(write_video(tmp_path / "a.mkv", [thermal], codec="ffv1", pixel_format="gray16le"))
    assert np.array_equal(frame.pixels, read_image(tmp_path / "a.png"))


def test_sound_that_outlasts_the_picture_is_no_damage(tmp_path):
    def add_sound(stream):
        sound = stream.container.add_stream("pcm_s16le", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 40000), np.int16), "s16", "mono")
        silence.sample_rate = 8000
        stream.container.mux(sound.encode(silence))

    assert len(list(read_video(write_video(tmp_path / "a.mkv", SCENES, prepare=add_sound)))) == 30


def test_damaged_videos_are_named(tmp_path):
    trees.cut_short(write_video(tmp_path / "no-index.mp4", SCENES))
    trees.cut_short(write_video(tmp_path / "streamed.mp4", SCENES, movflags="faststart"))
    trees.cut_short(write_video(tmp_path / "cut.mkv", SCENES))
    trees.cut_short(write_video(tmp_path / "cut.avi", SCENES, codec="mpeg4"))
    whole = write_video(tmp_path / "overwritten.mp4", SCENES).read_bytes()
    middle = len(whole) // 2
    (tmp_path / "overwritten.mp4").write_bytes(whole[:middle] + bytes(3000) + whole[middle + 3000 :])
    trees.write(tmp_path / "empty.mov", "")
    trees.write(tmp_path / "text.webm", "text")
    damaged = sorted(tmp_path.iterdir())
    write_video(tmp_path / "whole.mp4", SCENES)
    dataset = read_dataset(tmp_path, "target")
    assert [problem.partition(": ")[0] for problem in dataset.problems] == [path.as_posix() for path in damaged]
    assert len(dataset) == 30


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed_whatever_its_name(playlist, tmp_path, monkeypatch):
    monkeypatch.chdir(write_video(tmp_path / "other.ts", SCENES).parent)
    with pytest.raises(DaodError, match=r"list\.mp4: is not a readable video"):
        list(read_video(trees.write(tmp_path / "list.mp4", playlist)))


@pytest.mark.skipif(sys.platform == "win32", reason="a name cannot have a colon")
def test_a_name_is_never_taken_for_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(write_video(tmp_path / "other.mp4", SCENES).parent)
    with pytest.raises(DaodError, match="No such file"):
        list(read_video("file:other.mp4"))
    write_video(tmp_path / "file:other.mp4", SCENES[:2])
    assert len(list(read_video("file:other.mp4"))) == 2


def kept_of(pictures, rate=30):
    return [frame.number for frame in thinned(Frame(n, n / rate, pixels) for n, pixels in enumerate(pictures))]


@pytest.mark.parametrize("brightness", [1, 0.2])
def test_thinning_keeps_each_scene_once_in_spite_of_noise(brightness):
    random = np.random.default_rng(0)
    still = (scene(number // 40, (320, 192)) * brightness for number in range(120))
    noisy = ((pixels + random.normal(0, 4, pixels.shape)).clip(0, 255).astype(np.uint8) for pixels in still)
    assert kept_of(noisy) == [0, 40, 80]


def test_thinning_keeps_about_a_frame_a_second_of_a_small_object_before_a_fixed_camera():
    def with_object(left):
        pixels = scene(0, (320, 192))
        pixels[100:116, left : left + 10] = 0
        return pixels

    assert np.diff(kept_of(map(with_object, range(125)))).tolist() == [30] * 4


def test_a_target_mixes_images_and_videos_and_says_what_it_kept(tmp_path):
    trees.image(tmp_path / "a.png")
    lossless_video(tmp_path / "day/a.mkv", [SCENES[number // 5] for number in range(15)])
    write_video(tmp_path / "night/a.mp4", SCENES[10:12])
    target = open_dataset(tmp_path, "target")
    assert "1 image, 2 videos, 5 of 17 frames kept (the rest are near-identical); left out: nothing" in describe(target)
    day = [read_image(sample.path) for sample in target.samples if sample.video == tmp_path / "day/a.mkv"]
    assert max(difference(image, wanted) for image, wanted in zip(day, SCENES[:3], strict=True)) < 3


def test_a_targets_identity_follows_its_videos_content_and_not_the_cache(tmp_path, monkeypatch):
    trees.image(tmp_path / "footage/a.png")
    write_video(tmp_path / "footage/a.mp4", SCENES[:4])
    first = open_dataset(tmp_path / "footage", "target")
    first.samples[-1].path.unlink()
    assert all(sample.path.exists() for sample in open_dataset(tmp_path / "footage", "target").samples)

    shutil.move(tmp_path / "footage", tmp_path / "moved")
    monkeypatch.setenv("DAOD_CACHE", str(tmp_path / "z"))
    assert open_dataset(tmp_path / "moved", "target").fingerprint == first.fingerprint
    write_video(tmp_path / "moved/a.mp4", SCENES[1:5])
    assert open_dataset(tmp_path / "moved", "target").fingerprint != first.fingerprint


def test_held_out_videos_are_no_part_of_a_target_and_no_video_is_a_labelled_set(tmp_path):
    write_video(tmp_path / "train/a.mp4", SCENES[:2])
    write_video(tmp_path / "test/b.mp4", SCENES[2:5])
    target = open_dataset(tmp_path, "target")
    assert (len(target), list(target.left_out.values())) == (2, [[(tmp_path / "test/b.mp4").as_posix()]])
    assert len(open_dataset(tmp_path / "test", "target")) == 3
    for path in (tmp_path, tmp_path / "test/b.mp4"):
        with pytest.raises(DaodError, match="a video has no labels"):
            open_dataset(path, "source")


def test_without_the_decoder_its_install_command_is_named(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", SCENES[:1])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(DaodError, match=r"a\.mp4: is a video, which needs PyAV: pip install 'daod-suite\[video\]'"):
        open_dataset(tmp_path, "target")


def test_a_title_that_is_not_utf_8_does_not_matter(tmp_path):
    path = write_video(tmp_path / "a.avi", SCENES[:3], prepare=lambda stream: stream.metadata.update(title="Strasse"))
    assert b"Strasse" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Strasse", "Stra\xdfe ".encode("latin-1")))
    assert len(list(read_video(path))) == 3
