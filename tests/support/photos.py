"""Photos and videos in colours that the toy classifier tells apart."""

from fractions import Fraction

import av
import cv2
import numpy as np

from tests.support.images import make_noisy_image

RED = 200, 0, 0
GREEN = 0, 200, 0
BLUE = 0, 0, 200


def write_photos(directory, *colors):
    """Create `directory` with 0.jpg, 1.jpg and so on. Distinct noise keeps them from matching."""
    directory.mkdir()
    for index, color in enumerate(colors):
        image = make_noisy_image(color, seed=[index, *directory.name.encode()])
        image.save(directory / f"{index}.jpg")
    return directory


def write_video(path, frames):
    """Write `(H, W, 3)` uint8 RGB arrays as Motion JPEG at 10 frames per second."""
    height, width = frames[0].shape[:2]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), 10, (width, height))
    for frame in frames:
        writer.write(np.ascontiguousarray(frame[..., ::-1]))
    writer.release()
    return path


def encode_video(path, frames_by_time_ms, codec="mpeg4", pixel_format="yuv420p", **tags):
    """Write PIL images at the given timestamps. `tags` are attributes of the codec context."""
    time_base = Fraction(1, 1000)
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 25, time_base=time_base)
        codec_context = stream.codec_context
        codec_context.width, codec_context.height = frames_by_time_ms[0].size
        codec_context.pix_fmt = pixel_format
        for name, value in tags.items():
            setattr(codec_context, name, value)
        for time_ms, image in frames_by_time_ms.items():
            frame = av.VideoFrame.from_image(image)
            frame.pts = time_ms
            frame.time_base = time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
