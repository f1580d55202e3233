"""Checks of the model's configuration, so that its own errors never count as attack successes."""

from collections.abc import Sequence
from itertools import islice

from PIL import Image

from physpatch.eot.backgrounds import compute_stored_short_side
from physpatch.errors import UserError, format_option
from physpatch.imaging.conversion import composite_on_white
from physpatch.io.images import read_image
from physpatch.io.sources import ImageSource, is_video
from physpatch.io.video import iter_sampled_frames
from physpatch.models.base import CHECK_PHOTO_COUNT
from physpatch.models.ensemble import Ensemble
from physpatch.models.normalization_check import has_uncertain_normalization
from physpatch.objectives.registry import validate_normalization
from physpatch.reporting.headlines import find_excessive_control_errors
from physpatch.schemas.evaluations import PhotoResult
from physpatch.schemas.records import ObjectiveRecord


def check_normalization(
    model: Ensemble, sources: Sequence[ImageSource], label: int, *, are_clean: bool
) -> None:
    """Raise a `UserError` if a sample of `sources` shows that `normalize` or `bgr` is wrong.

    Args:
        model: The models to check. Nothing is read if their normalisation is certain.
        sources: Photos and videos of the object.
        label: The object's class index.
        are_clean: Whether `sources` are unpatched, so that the model must classify them correctly.
    """
    if not (sources and any(map(has_uncertain_normalization, model.members))):
        return
    stride = max(len(sources) // CHECK_PHOTO_COUNT, 1)
    min_side_px = compute_stored_short_side(model.preprocessings)
    photos = [
        photo
        for source in sources[::stride][:CHECK_PHOTO_COUNT]
        for photo in _read_first_frame(source, min_side_px)
    ]
    validate_normalization(model, model.preprocess(photos), label, are_clean=are_clean)


def require_recognized_controls(
    controls: Sequence[PhotoResult], objective: ObjectiveRecord
) -> None:
    """Raise a `UserError` if the model misclassifies most of the controls that count as trials."""
    error_rate = find_excessive_control_errors(controls)
    if error_rate is None:
        return
    example = next(photo for photo in controls if photo.is_wrong and not photo.left_out)
    keywords = ", ".join(map(format_option, ("label", "normalize", "bgr")))
    raise UserError(
        f"The model misses {objective.subject} in "
        f"{error_rate.success_rate * error_rate.n:.0f} of {error_rate.n} control photos "
        f"({example.name}: {example.verdicts[0].summary}), so the attack success rate would not "
        f"measure the patch.\nCheck {keywords} and {format_option('crop_pct')}, or take control "
        "photos that the model recognises."
    )


def _read_first_frame(source: ImageSource, min_side_px: int) -> list[Image.Image]:
    """Return a photo or a video's first frame in a list, which is empty for an empty video."""
    if is_video(source):
        return [frame for _, frame in islice(iter_sampled_frames(source), 1)]
    return [composite_on_white(read_image(source, min_side_px=min_side_px))]
