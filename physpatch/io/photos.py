"""Multithreaded decoding of many photos and video frames, with bounded memory."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TypeVar

from PIL import Image

from physpatch.config import DEFAULT_VIDEO_FRAMES
from physpatch.formatting import decode_filename
from physpatch.imaging.conversion import downscale_image
from physpatch.io.images import read_image
from physpatch.io.sources import ImageSource, is_video
from physpatch.io.video import iter_sharpest_frames

THREAD_COUNT = min(os.cpu_count() or 1, 4)  # Each thread holds one full-size photo in memory.
CHUNK_SIZE = 4 * THREAD_COUNT

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computed in a thread pool.

    Only `CHUNK_SIZE` items are consumed at a time, so memory does not grow with their number.
    """
    remaining_items = iter(items)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        while chunk := list(islice(remaining_items, CHUNK_SIZE)):
            # The chunk is completed before any result is yielded, because the consumer's torch
            # operations are much slower while these threads compete for the cores.
            yield from list(pool.map(function, chunk))


def map_photos(
    sources: Sequence[ImageSource],
    short_side_px: int,
    function: Callable[[ImageSource, str, Image.Image], Result],
) -> list[Result]:
    """Return the result of `function` for each photo, and for the sharpest frames of each video.

    Args:
        sources: Image files, video files or in-memory images.
        short_side_px: The maximum short side of the images that `function` receives.
        function: Takes the source, a display name and the RGB image. It runs in a worker thread.
    """

    def process_source(source: ImageSource) -> list[Result]:
        name = decode_filename(source.name)
        if is_video(source):
            return [
                function(source, f"{name} frame {index}", downscale_image(frame, short_side_px))
                for index, frame in iter_sharpest_frames(source, DEFAULT_VIDEO_FRAMES)
            ]
        photo = read_image(source, min_side_px=short_side_px)
        return [function(source, name, downscale_image(photo, short_side_px))]

    return [result for results in map_in_threads(process_source, sources) for result in results]
