"""The inputs of a later round, which are adapted to photos of the previous round's sticker."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from PIL import Image

from physpatch.config import OptimizationSettings, validate_min_ssim
from physpatch.eot.backgrounds import Background, compute_stored_short_side
from physpatch.eot.split import assign_test_split
from physpatch.errors import UserError
from physpatch.evaluation.adaptation import adapt_to_observations
from physpatch.evaluation.localization import SEARCH_SIDE_PX
from physpatch.evaluation.measurement import Observation, PatchMeasurer, load_run_profile
from physpatch.imaging.conversion import downscale_image
from physpatch.imaging.hashing import compute_thumbnail_hash
from physpatch.io.artwork import read_artwork
from physpatch.io.photos import map_photos
from physpatch.io.sources import ImageSource, compute_source_digest
from physpatch.models.ensemble import Ensemble
from physpatch.reporting.notes import describe_inpainted_photos, describe_unlocalized_photos
from physpatch.runs.inputs import RunInputs, RunPolicy
from physpatch.runs.load import load_backgrounds, resolve_run_classes
from physpatch.runs.model_records import get_model_settings
from physpatch.schemas.records import PhotoFingerprint
from physpatch.schemas.runs import MASK_FILENAME, Run

MIN_PHOTO_COUNT = 3
SSIM_ALLOWANCE = 0.05  # A later round may lose this much SSIM, because its views are harder.
# The stored photos retain their split, and the new photos are split separately.
REFINE_POLICY = RunPolicy(hold_out_test_photos=False)


def build_refinement_inputs(
    previous_run: Run,
    sources: Sequence[ImageSource],
    model: Ensemble,
    optimization: OptimizationSettings,
    min_ssim: float | None,
    directory: Path,
) -> RunInputs:
    """Return the inputs of the round after `previous_run`.

    Args:
        sources: Photos or videos of the printed patch of `previous_run`.
        min_ssim: The minimum SSIM. The default is derived from `previous_run`.
        directory: The new run's directory, which the stored model paths are relative to.
    """
    mask_file = previous_run.folder / MASK_FILENAME if previous_run.settings.masked else None
    artwork = read_artwork(previous_run.artwork, mask_file)
    profile = load_run_profile(previous_run)
    stored_backgrounds = load_backgrounds(previous_run)

    photos = _observe_photos(sources, previous_run, model)
    localized_photos = [background for background, observation in photos if observation]
    observations = [observation for _, observation in photos if observation]
    if len(observations) < MIN_PHOTO_COUNT:
        raise UserError(
            f"The sticker of {previous_run.folder} was found in {len(observations)} of "
            f"{len(photos)} photos.\n"
            f"Use at least {MIN_PHOTO_COUNT} photos that show it; 20 or more are recommended."
        )
    placements, ranges, profile = adapt_to_observations(
        observations, previous_run.settings.transforms, profile
    )
    new_backgrounds = [
        replace(background, placement=placement)
        for background, placement in zip(localized_photos, placements, strict=True)
    ]
    backgrounds = [*stored_backgrounds, *assign_test_split(new_backgrounds)]

    if min_ssim is None and optimization.method != "advpatch":
        min_ssim = _get_default_min_ssim(previous_run)
    updated_settings = {
        "search": optimization,
        "transforms": ranges,
        "profiled": True,
        "least_likeness": validate_min_ssim(min_ssim, optimization),
        "max_size_mm": None,
        **get_model_settings(model, directory),
    }
    unlocalized_names = [background.name for background, observation in photos if not observation]
    inpainted_names = [photo.name for photo in backgrounds if not photo.is_renderable]
    label, target = resolve_run_classes(previous_run, model.classes)
    return RunInputs(
        artwork=artwork,
        backgrounds=backgrounds,
        profile=profile,
        settings=previous_run.settings.model_copy(update=updated_settings),
        label=label,
        target=target,
        notes=[
            *describe_unlocalized_photos(unlocalized_names),
            *describe_inpainted_photos(inpainted_names),
        ],
        round=previous_run.round + 1,
        previous_patch=read_artwork(previous_run.patch),
        policy=REFINE_POLICY,
    )


def _get_default_min_ssim(run: Run) -> float:
    return max(run.settings.least_likeness or round(run.likeness.ssim - SSIM_ALLOWANCE, 2), 0)


def _observe_photos(
    sources: Sequence[ImageSource], run: Run, model: Ensemble
) -> list[tuple[Background, Observation | None]]:
    """Return each photo with the measurement of the run's sticker, or None if it is not found."""
    measurer = PatchMeasurer.from_run(run, model.preprocessing)
    short_side_px = compute_stored_short_side(model.preprocessings)
    digests = {source: compute_source_digest(source) for source in sources}

    def observe_photo(
        source: ImageSource, name: str, photo: Image.Image
    ) -> tuple[Background, Observation | None]:
        observation = measurer.measure_photo(photo, photo.size)
        fingerprint = PhotoFingerprint(digest=digests[source], trace=compute_thumbnail_hash(photo))
        background = Background(
            name,
            downscale_image(photo, short_side_px),
            fingerprint=fingerprint,
            box=measurer.estimate_object_box(observation, photo.size),
        )
        return background, observation

    return map_photos(sources, max(short_side_px, SEARCH_SIDE_PX), observe_photo)
