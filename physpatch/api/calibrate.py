"""`calibrate fit` and `calibrate preview`: fitting a printer profile, and soft proofing."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import numpy as np
from PIL import Image

from physpatch.calibration.fitting import HeldOutCells, fit_profile
from physpatch.calibration.measurement import (
    PHOTO_SHORT_SIDE_PX,
    ChartMeasurement,
    UnusablePhotoError,
    measure_chart,
)
from physpatch.eot.printer import apply_lut
from physpatch.errors import UserError
from physpatch.imaging.conversion import downscale_image, encode_image
from physpatch.imaging.planar import apply_gaussian_blur
from physpatch.io.discovery import find_media
from physpatch.io.files import PathLike, require_new_file, write_atomically
from physpatch.io.global_state import isolate_global_state
from physpatch.io.images import read_image
from physpatch.io.photos import map_photos
from physpatch.io.records import load_profile
from physpatch.io.sources import (
    ImageInput,
    ImageInputs,
    ImageSource,
    resolve_source,
    resolve_sources,
)
from physpatch.reporting.pages import render_page
from physpatch.schemas.profiles import ChartPhoto, PrinterProfile
from physpatch.units import parse_size_mm

log = logging.getLogger(__name__)

THUMBNAIL_PX = 240
MAX_PHOTOS_IN_ERROR = 3  # The problems of any further photos are logged instead.
PREVIEW_CHUNK_SIZE = 2**22  # `preview` converts this many samples at a time, to bound its memory.


@dataclass(frozen=True)
class _ProcessedPhoto:
    record: ChartPhoto
    measurement: ChartMeasurement | None
    thumbnail_jpeg: bytes


@isolate_global_state
def calibrate(photos: ImageInputs, *, out: PathLike) -> PrinterProfile:
    """Fit a printer profile to photos of the colour chart.

    Args:
        photos: Photos of the printed chart. Unusable ones are excluded, and listed in the report.
        out: The JSON file to write. The HTML report is written beside it.

    Example:
        >>> physpatch.calibrate("chart-photos", out="calibration/office.json").fit.mean_error
    """
    sources = resolve_sources(photos, "photos")
    profile_path = require_new_file(out, ".json")
    sources = find_media(sources)
    report_path = require_new_file(profile_path.with_suffix(".html"))

    processed_photos = map_photos(sources, PHOTO_SHORT_SIDE_PX, _process_photo)
    records = [photo.record for photo in processed_photos]
    measurements = [photo.measurement for photo in processed_photos if photo.measurement]
    if not measurements:
        _raise_no_usable_photo(records)
    profile, held_out = fit_profile(measurements, records)

    report = render_page(
        "profile.html",
        profile=profile,
        thumbnails=[photo.thumbnail_jpeg for photo in processed_photos],
        swatches=_build_swatches(held_out),
    )
    write_atomically(report_path, report)
    write_atomically(profile_path, profile.to_json())
    return profile


def _process_photo(_source: ImageSource, name: str, photo: Image.Image) -> _ProcessedPhoto:
    thumbnail_jpeg = encode_image(downscale_image(photo, THUMBNAIL_PX), "JPEG")
    try:
        measurement = measure_chart(photo)
    except UnusablePhotoError as error:
        return _ProcessedPhoto(ChartPhoto(file=name, problem=str(error)), None, thumbnail_jpeg)
    return _ProcessedPhoto(ChartPhoto(file=name, problem=None), measurement, thumbnail_jpeg)


def _raise_no_usable_photo(records: Sequence[ChartPhoto]) -> NoReturn:
    for record in records[MAX_PHOTOS_IN_ERROR:]:
        log.warning("%s: %s", record.file, record.problem)
    problems = "; ".join(
        f"{record.file} ({record.problem})" for record in records[:MAX_PHOTOS_IN_ERROR]
    )
    raise UserError(f"Cannot fit a profile, because no photo of the chart is usable.\n{problems}.")


def _build_swatches(held_out: HeldOutCells) -> list[tuple[Image.Image, float]]:
    """Return a 3 x 1 image and the CIEDE2000 error of each cell, with the largest error first.

    The pixels are the input, predicted and measured colours.
    """
    errors = held_out.compute_errors()
    colors = np.stack([held_out.input_rgb, held_out.predicted_rgb, held_out.measured_rgb], 1)
    pixels = (255 * colors).round().astype(np.uint8)
    return [(Image.fromarray(pixels[None, index]), errors[index]) for index in np.argsort(-errors)]


@isolate_global_state
def preview(
    image: ImageInput,
    *,
    profile: PathLike | PrinterProfile,
    out: PathLike,
    size: str | float | None = None,
) -> Path:
    """Write a soft proof: `image` as the profiled printer and camera would reproduce it.

    Args:
        out: The PNG file to write.
        size: The printed width. If it is set, the profile's blur is applied too.

    Example:
        >>> physpatch.preview("cat.png", profile="calibration/office.json", out="proof.png")
    """
    source = resolve_source(image, "image")
    output_path = require_new_file(out, ".png")
    printer_profile = load_profile(profile)
    width_mm = None if size is None else parse_size_mm(size)
    pixels = np.array(read_image(source))
    chunk_count = pixels.size // PREVIEW_CHUNK_SIZE + 1
    for rows in np.array_split(pixels[..., :3], chunk_count):
        rows[:] = (255 * apply_lut(rows / 255, printer_profile)).round()
    if width_mm:
        width_px = pixels.shape[1]
        pixels = apply_gaussian_blur(pixels, printer_profile.blur_mm * width_px / width_mm)
    return write_atomically(output_path, encode_image(Image.fromarray(pixels), compress_level=3))
