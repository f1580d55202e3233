"""Loading of stored runs, audits, printer profiles and captured scenes."""

import io
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageCms
from pydantic import ValidationError

from physpatch.errors import UserError, wrap_errors
from physpatch.io.files import IMAGE_SUFFIXES, PathLike
from physpatch.io.sources import ImageInput, ImageSource, resolve_source
from physpatch.schemas.audits import AUDIT_FILENAME, Audit
from physpatch.schemas.migrations import (
    AUDIT_FORMAT_VERSION,
    PROFILE_FORMAT_VERSION,
    RUN_FORMAT_VERSION,
    SCENE_FORMAT_VERSION,
    require_supported_version,
)
from physpatch.schemas.profiles import LUT_INPUT_COLORS, PrinterProfile
from physpatch.schemas.runs import RUN_FILENAME, UNSCORED_PATCH_FILENAME, Run
from physpatch.schemas.scenes import SCENE_FILENAME, CaptureResult

ICC_SIGNATURE = b"acsp"
ICC_SIGNATURE_OFFSET = 36
ICC_PRINTER_CLASS = "prtr"
# Reading another tool's `scene.json` raises one of these. A `UserError` is not among them.
FOREIGN_FILE_ERRORS = (
    OSError,
    json.JSONDecodeError,
    UnicodeError,
    KeyError,
    TypeError,
    ValidationError,
)


def read_versioned_json(file: Path, max_version: int) -> dict[str, Any]:
    """Return a stored JSON document, unless its `format_version` is above `max_version`."""
    document: dict[str, Any] = json.loads(file.read_bytes())
    require_supported_version(document, max_version, file)
    return document


def load_run(run: PathLike | Run) -> Run:
    """Load a finished run.

    Args:
        run: The run directory or its `run.json`. A `Run` is returned unchanged.

    Example:
        >>> physpatch.load_run("runs/mug").success_rate
    """
    if isinstance(run, Run):
        return run
    path = Path(run)
    directory = path.parent if path.name == RUN_FILENAME else path
    record_file = directory / RUN_FILENAME
    if (directory / UNSCORED_PATCH_FILENAME).exists() and not record_file.exists():
        raise UserError(f"The run {directory} is unfinished.\nRepeat its command to resume it.")
    hint = "Specify a directory that `physpatch optimize` wrote."
    with wrap_errors(f"Cannot open the run {directory}", hint):
        document = read_versioned_json(record_file, RUN_FORMAT_VERSION)
        return Run.model_validate(document | {"folder": directory})


def resolve_run_or_image(source: ImageInput | Run, keyword: str) -> Run | ImageSource:
    """Return `source` as an image, unless it is a run, its directory or its `run.json`."""
    if isinstance(source, Run):
        return source
    image_source = resolve_source(source, keyword)
    if isinstance(image_source, Path) and (
        image_source.is_dir()
        or image_source.name == RUN_FILENAME
        or not (image_source.exists() or image_source.suffix.lower() in IMAGE_SUFFIXES)
    ):
        return load_run(image_source)
    return image_source


def load_audit(audit: PathLike | Audit) -> Audit:
    """Load a finished audit.

    Args:
        audit: The audit directory, or its `audit.json`, which needs no other file. An `Audit` is
            returned unchanged.

    Example:
        >>> physpatch.load_audit("audits/v1").objects[0].area
    """
    if isinstance(audit, Audit):
        return audit
    path = Path(audit)
    file = path / AUDIT_FILENAME if path.is_dir() else path
    hint = f"Specify a directory that `physpatch audit` completed, or its {AUDIT_FILENAME}."
    with wrap_errors(f"Cannot open the audit {audit}", hint):
        document = read_versioned_json(file, AUDIT_FORMAT_VERSION)
        return Audit.model_validate(document | {"folder": file.parent})


def load_profile(profile: PathLike | PrinterProfile) -> PrinterProfile:
    """Load a printer profile.

    Args:
        profile: A JSON file from `calibrate fit`, or a printer's ICC profile. A `PrinterProfile`
            is returned unchanged.

    Example:
        >>> physpatch.load_profile("calibration/office.json").fit.mean_error
    """
    if isinstance(profile, PrinterProfile):
        return profile
    file = Path(profile)
    hint = "Specify a JSON file that `physpatch calibrate fit` wrote, or a printer's ICC profile."
    with wrap_errors(f"Cannot open the profile {file}", hint):
        if _is_icc_profile(file):
            return _convert_icc_profile(file)
        return PrinterProfile.model_validate(read_versioned_json(file, PROFILE_FORMAT_VERSION))


def _is_icc_profile(file: Path) -> bool:
    with file.open("rb") as stream:
        header = stream.read(ICC_SIGNATURE_OFFSET + len(ICC_SIGNATURE))
    return header[ICC_SIGNATURE_OFFSET:] == ICC_SIGNATURE


def _convert_icc_profile(file: Path) -> PrinterProfile:
    """Build a lookup table by soft proofing: sRGB to the printer's colour space, and back.

    The relative colorimetric intent makes the table relative to the paper's white.
    """
    printer_profile = ImageCms.ImageCmsProfile(io.BytesIO(file.read_bytes()))
    device_class = printer_profile.profile.device_class
    if device_class != ICC_PRINTER_CLASS:
        raise UserError(
            f"{file} has the ICC device class '{device_class}', so it describes a display or a "
            "camera and not a printer.\nUse the profile of your printer and paper."
        )
    printer_mode = printer_profile.profile.xcolor_space.strip().replace("GRAY", "L")
    srgb_profile = ImageCms.createProfile("sRGB")
    intent = ImageCms.Intent.RELATIVE_COLORIMETRIC
    image = Image.fromarray((255 * LUT_INPUT_COLORS[None]).round().astype(np.uint8))
    conversions = (
        (srgb_profile, printer_profile, printer_mode),
        (printer_profile, srgb_profile, "RGB"),
    )
    for input_profile, output_profile, mode in conversions:
        converted = ImageCms.profileToProfile(image, input_profile, output_profile, intent, mode)
        assert converted is not None  # Only an in-place conversion returns None.
        image = converted
    return PrinterProfile.from_table(np.asarray(image)[0] / 255, source="icc")


def load_capture_results(sources: Sequence[ImageSource]) -> list[CaptureResult]:
    """Return the `scene.json` record of each directory that contains one of `sources`.

    Another tool's file of that name is ignored. A record in a newer format raises a `UserError`,
    because it may hold data besides the photos that must not be dropped silently.
    """
    files = {source.with_name(SCENE_FILENAME) for source in sources if isinstance(source, Path)}
    captures = []
    for file in sorted(files):
        with suppress(*FOREIGN_FILE_ERRORS):
            document = read_versioned_json(file, SCENE_FORMAT_VERSION)
            captures.append(CaptureResult.model_validate(document))
    return captures
