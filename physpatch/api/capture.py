"""`capture`: background photos of the unpatched object, checked against the model."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Unpack

import torch
from PIL import Image

from physpatch.config import DEFAULT_VIDEO_FRAMES
from physpatch.eot.backgrounds import compute_stored_short_side
from physpatch.errors import UserError, format_option
from physpatch.evaluation.markers import find_marker, inpaint_marker
from physpatch.evaluation.recognition import (
    Recognition,
    describe_recognition_problem,
    predict_confidences,
    recognize_photo,
    select_prediction,
)
from physpatch.formatting import decode_filename
from physpatch.imaging.conversion import downscale_image, encode_image
from physpatch.io.camera import capture_photos
from physpatch.io.discovery import find_media
from physpatch.io.files import PathLike, find_unused_path, require_empty_directory, write_atomically
from physpatch.io.global_state import isolate_global_state
from physpatch.io.images import read_image
from physpatch.io.output_directory import PROGRESS_DIRECTORY, reserve_directory
from physpatch.io.photos import map_in_threads
from physpatch.io.sources import ImageInputs, ImageSource, is_video, resolve_sources
from physpatch.io.video import iter_sharpest_frames
from physpatch.models.ensemble import Ensemble
from physpatch.models.loading import ModelOptions, load_ensemble
from physpatch.objectives.predictions import (
    create_class_label,
    find_majority_class,
    get_top_predictions,
)
from physpatch.progress import create_progress_bar
from physpatch.schemas.scenes import SCENE_FILENAME, CapturedPhoto, CaptureResult

logger = logging.getLogger(__name__)

JPEG_QUALITY = 95
PNG_COMPRESS_LEVEL = 3
LIVE_TOP_K = 3


@dataclass(frozen=True)
class _EncodedPhoto:
    filename: str
    content: bytes  # The image file, without the source's metadata.
    preview: Image.Image  # Downscaled, with any marker inpainted, for classification.
    has_marker: bool


@dataclass(frozen=True)
class _SavedPhoto:
    path: Path
    recognition: Recognition
    has_marker: bool


@isolate_global_state
def capture(
    sources: ImageInputs = (),
    *,
    out: PathLike,
    camera: int | None = None,
    every: float | None = None,
    count: int | None = None,
    label: str | int | None = None,
    **options: Unpack[ModelOptions],
) -> CaptureResult:
    """Save photos of the unpatched object without their metadata, and classify each one.

    Args:
        sources: Photos, directories and videos. Only a video's sharpest frames are saved.
        out: A new directory for the photos and `scene.json`.
        camera: The index of a live camera, instead of `sources`.
        every: The interval between the camera's photos in seconds. By default, Enter takes one.
        count: The maximum number of photos from the camera or from each video.
        label: The object's class. The default is the majority prediction.
        options: The keywords of `load_model`.

    Example:
        >>> physpatch.capture("phone/mug", out="backgrounds/mug").label
    """
    source_arguments = resolve_sources(sources, "sources")
    _validate_arguments(source_arguments, camera, every, count)
    media_sources = find_media(source_arguments) if camera is None else []
    output_directory = require_empty_directory(out, ignored_name=PROGRESS_DIRECTORY)
    model = load_ensemble(**options)
    label_index = None if label is None else model.classes.find_index(label)
    preview_side_px = compute_stored_short_side(model.preprocessings)

    if camera is None:
        photos = _iter_source_photos(media_sources, count or DEFAULT_VIDEO_FRAMES, preview_side_px)
    else:
        photos = islice(_iter_camera_photos(camera, every, model, preview_side_px), count)
    with reserve_directory(output_directory):
        saved_photos = _save_photos(photos, output_directory, model, delete_on_error=camera is None)
        result = _build_result(saved_photos, model, label_index)
        write_atomically(output_directory / SCENE_FILENAME, result.to_json())
    return result


def _validate_arguments(
    sources: Sequence[ImageSource], camera: int | None, every: float | None, count: int | None
) -> None:
    if bool(sources) == (camera is not None):
        raise UserError(
            "Exactly one input is required.\n"
            f"Pass either photos, directories and videos, or {format_option('camera', 0)}."
        )
    if every is not None and camera is None:
        raise UserError(
            f"{format_option('every', every)} applies only to a live camera.\n"
            f"Omit it, or pass {format_option('camera')} instead of files."
        )
    if every is not None and not every > 0:
        raise UserError(
            f"{format_option('every', every)} is out of range.\nUse a positive number of seconds."
        )
    if count is not None and count < 1:
        raise UserError(f"{format_option('count', count)} is out of range.\nUse 1 or more.")


def _encode_photo(
    image: Image.Image, stem: str, preview_side_px: int, *, lossless: bool = False
) -> _EncodedPhoto:
    """Encode `image` as PNG if it is `lossless` or has an alpha channel, and otherwise as JPEG."""
    if lossless or image.mode == "RGBA":
        suffix = ".png"
        content = encode_image(image, compress_level=PNG_COMPRESS_LEVEL)
    else:
        suffix = ".jpg"
        content = encode_image(image, "JPEG", quality=JPEG_QUALITY, subsampling=0)
    detection = find_marker(image)
    return _EncodedPhoto(
        # An undecodable byte becomes a backslash escape, and Windows treats that as a separator.
        filename=decode_filename(stem).replace("\\", "") + suffix,
        content=content,
        preview=inpaint_marker(downscale_image(image, preview_side_px), detection),
        has_marker=detection is not None,
    )


def _iter_source_photos(
    sources: Sequence[ImageSource], max_frame_count: int, preview_side_px: int
) -> Iterator[_EncodedPhoto]:
    """Yield each photo, and then up to `max_frame_count` frames of each video."""

    def read_photo(source: ImageSource) -> _EncodedPhoto:
        is_png = source.suffix.lower() == ".png"
        return _encode_photo(read_image(source), source.stem, preview_side_px, lossless=is_png)

    photo_sources = [source for source in sources if not is_video(source)]
    with create_progress_bar() as progress:
        task_id = progress.add_task("Reading", total=len(sources))
        for photo in map_in_threads(read_photo, photo_sources):
            yield photo
            progress.advance(task_id)
        for video in filter(is_video, sources):
            for frame_index, frame in iter_sharpest_frames(video, max_frame_count):
                yield _encode_photo(frame, f"{video.stem}-{frame_index:05}", preview_side_px)
            progress.advance(task_id)


def _iter_camera_photos(
    camera_index: int, interval_s: float | None, model: Ensemble, preview_side_px: int
) -> Iterator[_EncodedPhoto]:
    describe_frame = partial(_describe_predictions, model=model)
    for number, frame in enumerate(capture_photos(camera_index, interval_s, describe_frame), 1):
        yield _encode_photo(frame, f"camera-{number:03}", preview_side_px)
        logger.info("Photo %d: %s", number, describe_frame(frame))


def _describe_predictions(frame: Image.Image, model: Ensemble) -> str:
    confidences = predict_confidences([frame], model)[0]
    predictions = get_top_predictions(confidences, model.classes, LIVE_TOP_K)
    return ", ".join(prediction.summary for prediction in predictions)


def _save_photos(
    photos: Iterator[_EncodedPhoto],
    output_directory: Path,
    model: Ensemble,
    *,
    delete_on_error: bool,
) -> list[_SavedPhoto]:
    """Classify and write each photo as it arrives.

    Args:
        photos: The photos to save.
        output_directory: Where to write them. A repeated file name gets a numeric suffix.
        model: The models that classify them.
        delete_on_error: Whether a `UserError` removes the files written so far. Copies of input
            files are cheap to recreate and would block a retry, but camera photos are unique.
    """
    saved_photos: list[_SavedPhoto] = []
    try:
        for photo in photos:
            if not saved_photos:
                model.validate_outputs(model.preprocess([photo.preview]))
            recognition = recognize_photo(photo.preview, model)
            path = find_unused_path(output_directory / photo.filename)
            write_atomically(path, photo.content)
            saved_photos.append(_SavedPhoto(path, recognition, photo.has_marker))
    except UserError:
        if delete_on_error:
            for saved_photo in saved_photos:
                saved_photo.path.unlink()
        raise
    if not saved_photos:
        raise UserError(
            "No photo was taken.\n"
            f"Press Enter to take one, or set an interval in seconds with {format_option('every')}."
        )
    return saved_photos


def _build_result(
    photos: Sequence[_SavedPhoto], model: Ensemble, explicit_label: int | None
) -> CaptureResult:
    """Check each photo against `explicit_label`, or against the majority prediction if None."""
    label = explicit_label
    if label is None:
        confidences = torch.stack([photo.recognition.confidences for photo in photos])
        label = find_majority_class(confidences)
    records = []
    for photo in photos:
        prediction = select_prediction(photo.recognition.confidences, label, model)
        problem = describe_recognition_problem(
            prediction, label, photo.recognition.cropped_prediction, model.threshold
        )
        records.append(
            CapturedPhoto(
                file=photo.path.name,
                answer=prediction,
                problem=problem,
                has_marker=photo.has_marker,
            )
        )
    return CaptureResult(
        n=len(records),
        label=create_class_label(label, model.classes),
        label_given=explicit_label is not None,
        models=model.names,
        photos=records,
    )
