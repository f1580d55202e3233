"""The inputs of a run, and how they change with the patch's printed width."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import torch

from physpatch.config import build_transform_ranges
from physpatch.eot.backgrounds import Background, BackgroundSet
from physpatch.eot.pipeline import EOTPipeline
from physpatch.eot.placements import compute_pose_ranges
from physpatch.eot.printer import PrinterModel, compute_calibrated_ranges, compute_profiled_ranges
from physpatch.eot.split import assign_test_split
from physpatch.eot.surfaces import create_surface
from physpatch.errors import UserError, format_option
from physpatch.evaluation.markers import ObjectPhotos
from physpatch.imaging.artwork import Artwork
from physpatch.imaging.conversion import to_image
from physpatch.imaging.validation import ImageTransform
from physpatch.io.fingerprints import compute_checksum
from physpatch.models.ensemble import Ensemble
from physpatch.models.manifest import compute_network_fingerprint
from physpatch.models.preprocessing import Preprocessing
from physpatch.patch.similarity import measure_similarity
from physpatch.reporting.notes import describe_markers
from physpatch.rng import make_generator
from physpatch.runs.clean_predictions import CleanPredictions, predict_clean_photos
from physpatch.schemas.profiles import PrinterProfile
from physpatch.schemas.runs import RunSettings, Similarity
from physpatch.units import MIN_STICKER_WIDTH_MM

MIN_PATCH_SCALE = 0.04  # A smaller patch covers only a few pixels of the model's input.
MAX_PATCH_SCALE = 1.001  # The photo's short side, with a tolerance for rounded scales.
MIN_WIDTH_SHRINK_FACTOR = 0.9  # The ratio of successive candidates for the minimum width.
# A marker determines these ranges, so the user cannot also set them.
POSE_RANGE_NAMES = frozenset({"scale", "region", "rotation_deg", "tilt_deg", "zoom", "digital"})
# Networks are compared by content instead of by path, and `max_seconds` may change on resuming.
MANIFEST_EXCLUDED_SETTINGS: Any = {"search": {"max_seconds", "prior", "features"}, "weights": True}


@dataclass(frozen=True)
class RunPolicy:
    """How a run selects its photos and measures its width. The defaults are `optimize`'s.

    Attributes:
        keep_undetected_photos: Use photos in which a detector misses the unpatched object.
        hold_out_test_photos: Assign a test split, if there are enough photos.
        exclude_infeasible_photos: Optimise again without the photos on which no patch succeeds.
        use_calibrated_ranges: Without a printer profile, use the narrow colour ranges of a
            calibrated printer instead of the generic ones.
        limit_worst_region: Penalise the worst region, and in a size search let `likeness` limit the
            5th percentile of the SSIM.
        restart_count: The number of independent optimisations in the size search, whose critical
            widths are stored in the run. With 0, each optimisation is warm-started.
        round_width_up: Round the resulting width up instead of to the nearest millimetre.
    """

    keep_undetected_photos: bool = False
    hold_out_test_photos: bool = True
    exclude_infeasible_photos: bool = True
    use_calibrated_ranges: bool = False
    limit_worst_region: bool = True
    restart_count: int = 0
    round_width_up: bool = True


DEFAULT_POLICY: Final = RunPolicy()


@dataclass(frozen=True)
class PatchResizer:
    """Computes the placements and EOT ranges of a patch at any printed width.

    Attributes:
        initial_settings: The settings whose `scale` range corresponds to their `size_mm`.
        fixed_ranges: Overrides of the preset's ranges that do not depend on the width.
        photo_indices: The index in `photos` of each of the run's backgrounds.
    """

    photos: ObjectPhotos
    artwork: Artwork
    initial_settings: RunSettings
    fixed_ranges: Mapping[str, Any]
    photo_indices: Sequence[int]

    def resize_patch(self, width_mm: float) -> tuple[list[Background], RunSettings]:
        """Return the backgrounds with their placements, and the settings, at `width_mm`."""
        settings = self.initial_settings
        backgrounds = self._place_patch(width_mm)
        placements = [background.placement for background in backgrounds if background.placement]
        pose_ranges: Mapping[str, Any]
        if placements:
            pose_ranges = compute_pose_ranges(placements)
        else:
            ratio = width_mm / settings.size_mm
            scale = tuple(min(round(bound * ratio, 4), 1) for bound in settings.transforms.scale)
            pose_ranges = {"scale": scale}
        ranges = build_transform_ranges(
            settings.search.preset, {**self.fixed_ranges, **pose_ranges}
        )
        return (
            [backgrounds[index] for index in self.photo_indices],
            settings.model_copy(update={"size_mm": float(width_mm), "transforms": ranges}),
        )

    def find_min_width(self, scale_per_mm: float) -> float:
        """Return the smallest width that is visible to the model and covers every marker."""
        lower_limit_mm = max(MIN_STICKER_WIDTH_MM, MIN_PATCH_SCALE / scale_per_mm)
        width_mm = self.initial_settings.size_mm
        while True:
            smaller_mm = int(MIN_WIDTH_SHRINK_FACTOR * width_mm)
            if smaller_mm < lower_limit_mm or not self._can_place_patch(smaller_mm):
                return width_mm
            width_mm = smaller_mm

    def select_photos(self, indices: Sequence[int]) -> "PatchResizer":
        """Return a copy for the subset of the run's backgrounds at `indices`."""
        return replace(self, photo_indices=[self.photo_indices[index] for index in indices])

    def _place_patch(self, width_mm: float) -> list[Background]:
        wrap_mm = self.initial_settings.wrap_mm
        return self.photos.place_patch(self.artwork.alpha_image, width_mm, wrap_mm)

    def _can_place_patch(self, width_mm: float) -> bool:
        try:
            self._place_patch(width_mm)
        except UserError:  # At `width_mm`, the artwork does not cover a marker.
            return False
        return True


@dataclass(frozen=True)
class RunInputs:
    """Everything that a run depends on, except its networks.

    Attributes:
        label: The true class. None selects the prediction for the majority of the photos.
        target: The target class. None makes the attack untargeted.
        notes: Warnings about the inputs, for the report.
        round: 1 for `optimize`. Each `refine` increments it.
        previous_patch: The patch to warm-start from, which is also scored as a control.
        resizer: Set only if the run searches for the patch's width.
        min_width_mm: The lower limit of that search.
        transform: The user's transform of each rendered batch.
    """

    artwork: Artwork
    backgrounds: Sequence[Background]
    profile: PrinterProfile | None
    settings: RunSettings
    label: str | int | None
    target: str | int | None
    notes: Sequence[str] = ()
    round: int = 1
    previous_patch: Artwork | None = None
    policy: RunPolicy = DEFAULT_POLICY
    resizer: PatchResizer | None = None
    min_width_mm: float = MIN_STICKER_WIDTH_MM
    transform: ImageTransform | None = None

    @property
    def training_indices(self) -> list[int]:
        """The indices of the backgrounds that the optimiser may render."""
        return [
            index
            for index, background in enumerate(self.backgrounds)
            if not (background.held_out or background.is_infeasible)
        ]

    def predict_clean_photos(self, model: Ensemble) -> CleanPredictions:
        return predict_clean_photos(
            self.backgrounds,
            model,
            self.label,
            self.target,
            self.settings.transforms.region,
            keep_undetected=self.policy.keep_undetected_photos,
        )

    def apply_clean_predictions(self, clean_predictions: CleanPredictions) -> "RunInputs":
        """Return a copy with only the usable photos, their objects' boxes and the test split."""
        backgrounds = clean_predictions.backgrounds
        if self.policy.hold_out_test_photos:
            backgrounds = assign_test_split(backgrounds)
        resizer = self.resizer and self.resizer.select_photos(clean_predictions.usable_indices)
        return replace(self, backgrounds=backgrounds, resizer=resizer)

    def mark_infeasible_photos(self, indices: Collection[int]) -> "RunInputs":
        """Return a copy in which the backgrounds at `indices` are excluded from training."""
        backgrounds = [
            replace(background, is_infeasible=index in indices)
            for index, background in enumerate(self.backgrounds)
        ]
        return replace(self, backgrounds=backgrounds)

    def resize_patch(self, width_mm: float) -> "RunInputs":
        """Return the inputs for a patch of `width_mm`, or `self` if the width is fixed."""
        if self.resizer is None:
            return self
        resized_backgrounds, settings = self.resizer.resize_patch(width_mm)
        backgrounds = [
            replace(background, placement=resized.placement)
            for background, resized in zip(self.backgrounds, resized_backgrounds, strict=True)
        ]
        return replace(self, backgrounds=backgrounds, settings=settings)

    def build_eot(
        self, device: torch.device, backgrounds: Sequence[Background] | BackgroundSet | None = None
    ) -> EOTPipeline:
        """Return the EOT pipeline over `backgrounds`, by default all of the run's."""
        surface = create_surface(self.settings.size_mm, self.settings.wrap_mm)
        return EOTPipeline(
            self.backgrounds if backgrounds is None else backgrounds,
            self.settings.transforms,
            self.profile,
            surface,
            device,
            self.transform,
        )

    def build_training_eot(self, device: torch.device) -> EOTPipeline:
        """Return the EOT pipeline over the backgrounds at `training_indices`."""
        backgrounds = [self.backgrounds[index] for index in self.training_indices]
        return self.build_eot(device, backgrounds)

    def measure_similarity(self, patch: Artwork) -> Similarity:
        """Return the SSIM and colour error between `patch` and the artwork."""
        printer = PrinterModel(self.profile if self.settings.judged_on_print else None)
        artwork = self.artwork
        if artwork.size != patch.size:
            artwork = artwork.resize_to_width(patch.size[1])
        return measure_similarity(to_image(patch.to_rgba()), to_image(artwork.to_rgba()), printer)

    def make_generator(self, stream_name: str) -> torch.Generator:
        """Return a generator that is seeded by the run's seed, its round and `stream_name`."""
        return make_generator(self.settings.search.seed, self.round, stream_name)

    def build_manifest(self) -> dict[str, Any]:
        """Return the values, other than the model's, that must be unchanged to resume a run."""
        boxes = [(background.box, background.annotations) for background in self.backgrounds]
        return {
            "artwork": compute_checksum(self.artwork.to_rgba(), self.artwork.mask),
            "photos": compute_checksum(*(background.photo for background in self.backgrounds)),
            "boxes": compute_checksum(*boxes),
            "profile": compute_checksum(self.profile and self.profile.to_json()),
            "settings": self.settings.model_dump(exclude=MANIFEST_EXCLUDED_SETTINGS),
            "prior": compute_network_fingerprint(self.settings.search.prior),
            "features": compute_network_fingerprint(self.settings.search.features),
            "previous patch": self.previous_patch
            and compute_checksum(self.previous_patch.to_rgba()),
            "objective": [str(self.label), str(self.target)],
        }


def build_first_round_inputs(
    photos: ObjectPhotos,
    artwork: Artwork,
    profile: PrinterProfile | None,
    settings: RunSettings,
    *,
    range_overrides: Mapping[str, Any],
    label: str | int | None,
    target: str | int | None,
    preprocessing: Preprocessing,
    policy: RunPolicy = DEFAULT_POLICY,
) -> RunInputs:
    """Return the inputs of a run that starts from the artwork.

    The EOT ranges come from, in increasing priority: the preset, the printer's calibration,
    `range_overrides` and the markers' poses.

    Args:
        range_overrides: The fields of `TransformRanges` that the user set.
        preprocessing: The model's, whose resolution converts the profile's blur to pixels.
    """
    if photos.markers:
        _reject_pose_overrides(range_overrides)
    printer_ranges: Mapping[str, Any] = {}
    if profile:
        printer_ranges = compute_profiled_ranges(profile, max(preprocessing.resize_size))
    elif policy.use_calibrated_ranges:
        printer_ranges = compute_calibrated_ranges()
    resizer = PatchResizer(
        photos,
        artwork,
        initial_settings=settings,
        fixed_ranges={**printer_ranges, **range_overrides},
        photo_indices=range(len(photos.backgrounds)),
    )
    backgrounds, settings = resizer.resize_patch(settings.size_mm)
    notes = describe_markers(len(photos.markers), settings.size_mm, photos.unmarked_names)
    inputs = RunInputs(artwork, backgrounds, profile, settings, label, target, notes, policy=policy)
    if not settings.max_size_mm:
        return inputs

    min_scale, max_scale = settings.transforms.scale
    validate_max_size(settings.max_size_mm, max_scale / settings.size_mm)
    min_width_mm = resizer.find_min_width(min_scale / settings.size_mm)
    return replace(inputs, resizer=resizer, min_width_mm=min(min_width_mm, settings.max_size_mm))


def validate_max_size(max_size_mm: float, scale_per_mm: float) -> None:
    """Raise `UserError` if a patch of `max_size_mm` would be wider than the photo's short side."""
    if max_size_mm * scale_per_mm > MAX_PATCH_SCALE:
        option = format_option("max_size", f"{max_size_mm:g}mm")
        raise UserError(
            f"With {option}, the patch would be wider than the photo.\n"
            f"Use at most {1 / scale_per_mm:.0f}mm."
        )


def _reject_pose_overrides(range_overrides: Mapping[str, Any]) -> None:
    if conflicting_names := range_overrides.keys() & POSE_RANGE_NAMES:
        name = min(conflicting_names)
        raise UserError(
            f"{format_option(name, range_overrides[name])} conflicts with the marker in these "
            f"photos, which determines the pose.\nOmit {format_option(name)}."
        )
