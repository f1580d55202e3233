"""Video decoding with FFmpeg, and the selection of frames by time or by sharpness."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.filter import Graph
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import maximum_filter1d

from physpatch.errors import wrap_errors

FALLBACK_FRAME_RATE = 30  # This applies to a stream that declares no frame rate.
# The header of a complete video may declare a frame or two more than the stream contains.
DURATION_TOLERANCE_S = 0.25
HDR_TRANSFER_FUNCTIONS = 16, 18  # These are the ITU-T H.273 code points of PQ and HLG.
TONE_MAPPING_OPTIONS = "out_transfer=bt709:out_primaries=bt709:intent=perceptual"

SAMPLES_PER_SECOND = 2
TIMESTAMP_TOLERANCE_S = 1e-3

SHARPNESS_SIDE_PX = 320  # Sharpness is measured on frames with about this short side.
MIN_RELATIVE_SHARPNESS = 0.5  # A frame with less than this fraction of the reference is blurred.
MAX_REFERENCE_RATIO = 5  # The reference is at least the video's maximum sharpness over this ratio.
CANDIDATES_PER_FRAME = 10  # The number of candidates that is considered for each requested frame.
THUMBNAIL_SIDE_PX = 16
MIN_THUMBNAIL_DISTANCE = 0.12  # The mean absolute difference of two standardised thumbnails.

Frame = tuple[int, Image.Image]  # The frame index and the upright RGB image.


@dataclass(frozen=True)
class _DecodedFrame:
    """A frame whose conversion to RGB is deferred, because most frames are never selected."""

    frame: av.VideoFrame
    end_time_s: float  # Measured from the start of the first frame.
    tone_mapper: Graph | None

    def to_image(self) -> Image.Image:
        """Return the frame upright and in standard dynamic range."""
        frame = self.frame
        rotation_deg = frame.rotation
        if self.tone_mapper:
            self.tone_mapper.vpush(frame)
            frame = self.tone_mapper.vpull()
        return Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(rotation_deg, expand=True)


def read_declared_duration(path: Path) -> float:
    """Return the duration in seconds according to the header, or 0 if it is unavailable."""
    with suppress(av.FFmpegError, IndexError), _open_video(path) as container:
        stream = container.streams.video[0]
        # FFmpeg shortens the duration of a truncated AVI, but not its frame count.
        if container.format.name == "avi":
            return float(stream.frames * (stream.time_base or 0))
        if stream.duration and stream.time_base:
            return float(stream.duration * stream.time_base)
        hours, minutes, seconds = map(float, stream.metadata.get("DURATION", "0:0:0").split(":"))
        return 3600 * hours + 60 * minutes + seconds
    return 0


def iter_sampled_frames(path: Path) -> Iterator[Frame]:
    """Yield the frame that is displayed at each multiple of `1 / SAMPLES_PER_SECOND` seconds.

    Blurred frames are included, because selecting frames would bias a success rate.
    """
    sample_count = 0
    for index, decoded in enumerate(_decode_frames(path)):
        while sample_count / SAMPLES_PER_SECOND < decoded.end_time_s - TIMESTAMP_TOLERANCE_S:
            sample_count += 1
            yield index, decoded.to_image()


def iter_sharpest_frames(path: Path, max_count: int) -> Iterator[Frame]:
    """Yield up to `max_count` sharp, mutually distinct frames, spread over the video.

    The video is decoded twice: once to measure every frame, and once to convert the selected ones.
    """
    sharpness, thumbnails, frame_rate = _measure_frames(path)
    candidates = _select_sharp_indices(sharpness, frame_rate, CANDIDATES_PER_FRAME * max_count)
    by_sharpness = candidates[np.argsort(-sharpness[candidates], kind="stable")]
    distinct_indices = sorted(_remove_duplicate_frames(by_sharpness, thumbnails))

    count = min(max_count, len(distinct_indices))
    positions = np.linspace(0, len(distinct_indices) - 1, count).round().astype(int)
    selected_indices = {distinct_indices[position] for position in positions}
    for index, decoded in enumerate(_decode_frames(path)):
        if index in selected_indices:
            yield index, decoded.to_image()


def _measure_frames(path: Path) -> tuple[NDArray[np.float64], NDArray[np.float32], int]:
    """Measure all `N` frames of a video.

    Returns:
        The `(N,)` variances of the Laplacian, the `(N, D)` flattened and standardised thumbnails,
        and the mean number of frames per second.
    """
    sharpness = []
    thumbnails = []
    duration_s = 0.0
    for decoded in _decode_frames(path):
        frame = decoded.frame
        factor = max(min(frame.width, frame.height) // SHARPNESS_SIDE_PX, 1)
        gray = frame.reformat(
            frame.width // factor, frame.height // factor, "gray", interpolation="AREA"
        ).to_ndarray()
        sharpness.append(float(cv2.Laplacian(gray, cv2.CV_32F).var()))
        size = THUMBNAIL_SIDE_PX, THUMBNAIL_SIDE_PX
        thumbnail = cv2.resize(gray, size, interpolation=cv2.INTER_AREA).astype(np.float32)
        thumbnails.append(((thumbnail - thumbnail.mean()) / (thumbnail.std() + 1)).ravel())
        duration_s = decoded.end_time_s
    return np.array(sharpness), np.array(thumbnails), round(len(sharpness) / duration_s)


def _select_sharp_indices(
    sharpness: NDArray[np.float64], frame_rate: int, max_count: int
) -> NDArray[np.int_]:
    """Return the indices of up to `max_count` unblurred frames, in increasing order."""
    # Texture varies along a video, so the reference is the sharpest frame within one second.
    local_maximum = maximum_filter1d(sharpness, 2 * frame_rate + 1)
    reference = np.maximum(local_maximum, sharpness.max() / MAX_REFERENCE_RATIO)
    indices = np.flatnonzero(sharpness >= MIN_RELATIVE_SHARPNESS * reference)
    # One frame is kept per segment, so the cost of deduplication is independent of the duration.
    segments = np.array_split(indices, min(len(indices), max_count))
    return np.array([segment[sharpness[segment].argmax()] for segment in segments])


def _remove_duplicate_frames(
    indices: NDArray[np.int_], thumbnails: NDArray[np.float32]
) -> list[int]:
    """Return those of `indices` whose thumbnail differs from that of every earlier retained one."""
    distinct_indices: list[int] = []
    for index in indices:
        distances = np.abs(thumbnails[distinct_indices] - thumbnails[index]).mean(1)
        if (distances > MIN_THUMBNAIL_DISTANCE).all():
            distinct_indices.append(int(index))
    return distinct_indices


def _decode_frames(path: Path) -> Iterator[_DecodedFrame]:
    """Yield every frame, and then raise a `UserError` if the video is empty or truncated."""
    hint = "Use a complete MP4 or MOV file. If this is a copy, copy it again."
    with wrap_errors(f"Cannot read {path}", hint), _open_video(path) as container:
        stream = container.streams.video[0]
        stream.thread_type = "AUTO"
        frame_period_s = 1 / float(stream.guessed_rate or FALLBACK_FRAME_RATE)
        tone_mapper = None
        first_timestamp_s = None
        end_time_s = 0.0
        for frame in container.decode(stream):
            if tone_mapper is None and frame.color_trc in HDR_TRANSFER_FUNCTIONS:
                tone_mapper = _build_tone_mapper(stream)
            timestamp_s = end_time_s if frame.time is None else frame.time
            if first_timestamp_s is None:
                first_timestamp_s = timestamp_s
            frame_duration_s = float(frame.duration * (frame.time_base or 0)) or frame_period_s
            end_time_s = timestamp_s - first_timestamp_s + frame_duration_s
            yield _DecodedFrame(frame, end_time_s, tone_mapper)

        if first_timestamp_s is None:
            raise ValueError("it has no decodable frames")
        declared_s = read_declared_duration(path)
        tolerance_s = max(DURATION_TOLERANCE_S, 2 * frame_period_s)
        if first_timestamp_s + end_time_s < declared_s - tolerance_s:
            raise ValueError(f"it is truncated at {end_time_s:.1f} s of {declared_s:.1f} s")


def _build_tone_mapper(stream: VideoStream) -> Graph:
    """Return an FFmpeg filter graph that maps the stream's HDR frames to BT.709 RGB."""
    graph = Graph()
    filters = graph.add("scale", TONE_MAPPING_OPTIONS), graph.add("format", "rgb24")
    graph.link_nodes(graph.add_buffer(stream), *filters, graph.add("buffersink"))
    return graph


def _open_video(path: Path) -> InputContainer:
    # FFmpeg would parse a relative path that contains a colon as a URL.
    return av.open(str(path.absolute()))
