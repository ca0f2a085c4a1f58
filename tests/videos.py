"""Small generated videos."""

import av
import numpy as np
from PIL import Image


def write_video(path, frames, rate=10, codec="libx264", pixel_format="yuv420p", prepare=None, **container_options):
    """From `[H, W, 3]` bytes, or `[H, W]` arrays of 16 bits. `prepare` may change the stream first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", container_options=container_options) as container:
        options = {"preset": "ultrafast", "crf": "12"} if codec == "libx264" else {}
        stream = container.add_stream(codec, rate, options | {"bf": "2"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt = pixel_format
        if prepare:
            prepare(stream)
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24" if pixels.ndim == 3 else "gray16le")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def lossless_video(path, frames, **options):
    return write_video(path, frames, codec="ffv1", pixel_format="bgr0", **options)


def scene(seed, size=(96, 64)):
    """Smooth blotches of colour, which differ wholly from seed to seed."""
    blotches = np.random.default_rng(seed).integers(256, size=(4, 6, 3), dtype=np.uint8)
    return np.array(Image.fromarray(blotches).resize(size, Image.Resampling.BILINEAR))
