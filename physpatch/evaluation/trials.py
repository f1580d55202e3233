"""Selection of the photos that count as trials.

An excluded photo stays in the results, with the reason in `PhotoResult.left_out`.
"""

from collections import defaultdict
from collections.abc import Sequence

from physpatch.errors import UserError, format_option
from physpatch.imaging.hashing import compute_thumbnail_difference, is_same_thumbnail
from physpatch.io.sources import ImageSource, compute_source_digest, make_unique_names
from physpatch.schemas.evaluations import PhotoResult
from physpatch.schemas.records import ObjectiveRecord
from physpatch.schemas.runs import Run

DUPLICATE_REASON = "a duplicate of another photo"
TRAINING_PHOTO_REASON = "the run was optimised on those photos, so they cannot test it"
NO_PATCH_REASON = "neither the patch nor the object was found"
NO_OBJECT_REASON = (
    "the object's class is not among the model's likely classes. If a patch caused that, pass "
    "--run, --sticker or --target, so that an attack can be distinguished from an unrelated scene"
)
MAX_DUPLICATE_DIFFERENCE = 1  # The mean absolute difference of two thumbnails, in 8-bit levels.


def exclude_duplicates(
    photos: Sequence[PhotoResult], controls: Sequence[PhotoResult] = ()
) -> list[PhotoResult]:
    """Exclude each photo or video that repeats an earlier one, under any name or format.

    Raises:
        UserError: One of `photos` is also among `controls`.
    """
    control_files = _group_by_file(controls).values()
    unique_files: list[list[PhotoResult]] = []
    duplicate_names = set()
    for name, frames in _group_by_file(photos).items():
        if any(_is_duplicate(frames, control_frames) for control_frames in control_files):
            raise make_control_overlap_error(name)
        if any(_is_duplicate(frames, unique_frames) for unique_frames in unique_files):
            duplicate_names.add(name)
        else:
            unique_files.append(frames)
    return [
        _exclude_photo(photo, DUPLICATE_REASON) if photo.file in duplicate_names else photo
        for photo in photos
    ]


def make_control_overlap_error(name: str) -> UserError:
    return UserError(
        f"{name} is both a patched photo and a control photo.\n"
        f"Remove it from the photos or from {format_option('control')}."
    )


def exclude_training_photos(
    photos: Sequence[PhotoResult], sources: Sequence[ImageSource], run: Run
) -> list[PhotoResult]:
    """Exclude the photos that `refine` optimised `run` on, even if renamed or converted.

    Args:
        photos: The results for `sources`.
        sources: The evaluated photos and videos.
        run: The run whose patch is evaluated.

    Raises:
        UserError: All of `sources` are training photos.
    """
    if run.round == 1:
        return list(photos)
    fingerprints = [background.origin for background in run.backgrounds if background.origin]
    digests = dict(
        zip(make_unique_names(sources), map(compute_source_digest, sources), strict=True)
    )
    training_names = {
        photo.file
        for photo in photos
        for fingerprint in fingerprints
        if fingerprint.digest == digests[photo.file]
        or is_same_thumbnail(fingerprint.trace, photo.coarse_hash)
    }
    if len(training_names) == len(sources):
        raise UserError(
            f"{format_option('run', run.folder)} was optimised on all of these photos, so they "
            "cannot test it.\nPrint that run's patch, and take new photos."
        )
    return [
        _exclude_photo(photo, TRAINING_PHOTO_REASON) if photo.file in training_names else photo
        for photo in photos
    ]


def exclude_photos_without_patch(
    photos: Sequence[PhotoResult], objective: ObjectiveRecord
) -> list[PhotoResult]:
    """Exclude the photos in which neither the patch was located nor the object recognised.

    Any unrelated scene meets an untargeted objective, so such a photo is no evidence of an attack.
    With a target, all photos are retained.
    """
    if objective.target:
        return list(photos)
    return [
        photo
        if photo.sticker or _is_object_predicted(photo, objective)
        else _exclude_photo(photo, NO_PATCH_REASON)
        for photo in photos
    ]


def exclude_photos_without_object(
    photos: Sequence[PhotoResult], objective: ObjectiveRecord
) -> list[PhotoResult]:
    """Exclude the photos in which the object's class is implausible.

    This replaces `exclude_photos_without_patch` when there is no patch to locate.
    """
    if objective.target:
        return list(photos)
    # If the class is implausible in most photos, it may be plausible in the others by chance.
    is_unrelated_scene = sum(photo.shows_object for photo in photos) < len(photos) / 2
    return [
        photo
        if photo.shows_object and not is_unrelated_scene
        else _exclude_photo(photo, NO_OBJECT_REASON)
        for photo in photos
    ]


def _exclude_photo(photo: PhotoResult, reason: str) -> PhotoResult:
    """Return an excluded copy of `photo`. An earlier reason takes precedence."""
    return photo.model_copy(update={"left_out": photo.left_out or reason})


def _is_object_predicted(photo: PhotoResult, objective: ObjectiveRecord) -> bool:
    """Return whether the label is any model's top-1 class or among its detections."""
    if objective.hides and photo.is_wrong:
        return False
    return any(
        objective.label is not None and prediction.index == objective.label.index
        for result in photo.verdicts
        for prediction in result.boxes or result.top[:1]
    )


def _group_by_file(photos: Sequence[PhotoResult]) -> dict[str, list[PhotoResult]]:
    frames_by_file = defaultdict(list)
    for photo in photos:
        frames_by_file[photo.file].append(photo)
    return frames_by_file


def _is_duplicate(frames: Sequence[PhotoResult], other_frames: Sequence[PhotoResult]) -> bool:
    return len(frames) == len(other_frames) and all(map(_is_same_frame, frames, other_frames))


def _is_same_frame(first: PhotoResult, second: PhotoResult) -> bool:
    if not is_same_thumbnail(first.coarse_hash, second.coarse_hash):
        return False
    difference = compute_thumbnail_difference(first.fine_hash, second.fine_hash)
    return bool(difference.mean() < MAX_DUPLICATE_DIFFERENCE)
