"""The options that `optimize` and `optimize_patch` share, validated before any network loads."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from physpatch.config import (
    DEFAULT_MIN_SSIM,
    DEFAULT_OPTIMIZATION,
    DEFAULT_PAPER,
    DEFAULT_SIZE,
    PAPER_FEATURE_MODEL,
    MethodName,
    OptimizationSettings,
    PaperSize,
    Preset,
    TransformRanges,
    build_transform_ranges,
    validate_min_ssim,
)
from physpatch.eot.surfaces import create_surface
from physpatch.errors import UserError, format_option
from physpatch.evaluation.markers import ObjectPhotos
from physpatch.imaging.artwork import Artwork
from physpatch.io.files import PathLike
from physpatch.io.records import load_profile
from physpatch.models.ensemble import Ensemble
from physpatch.printing.layout import compute_layout
from physpatch.runs.inputs import RunInputs, build_first_round_inputs
from physpatch.runs.model_records import get_model_settings
from physpatch.schemas.profiles import PrinterProfile
from physpatch.schemas.runs import RunSettings
from physpatch.units import parse_size_mm


@dataclass(frozen=True)
class PatchOptions:
    """The parsed options of a first round.

    Attributes:
        range_overrides: The fields of `ranges` that the user set.
        size_mm: None selects the marker's width, or `DEFAULT_SIZE`.
    """

    optimization: OptimizationSettings
    ranges: TransformRanges
    range_overrides: Mapping[str, Any]
    size_mm: float | None
    max_size_mm: float | None
    wrap_mm: float | None
    min_ssim: float | None
    paper: PaperSize
    profile: PrinterProfile | None

    @classmethod
    def from_keywords(
        cls,
        *,
        size: str | float | None = None,
        max_size: str | float | None = None,
        likeness: float | None = None,
        wrap: str | float | None = None,
        profile: PathLike | PrinterProfile | None = None,
        paper: PaperSize = DEFAULT_PAPER,
        success: float = DEFAULT_OPTIMIZATION.success,
        max_seconds: float | None = None,
        method: MethodName = DEFAULT_OPTIMIZATION.method,
        preset: Preset = DEFAULT_OPTIMIZATION.preset,
        prior: PathLike | None = DEFAULT_OPTIMIZATION.prior,
        features: str | None = None,
        seed: int = DEFAULT_OPTIMIZATION.seed,
        digital: bool = False,
        **range_overrides: Any,
    ) -> Self:
        """Parse the keywords that `physpatch.optimize` documents."""
        if digital and (profile is not None or wrap is not None):
            option = format_option("wrap" if profile is None else "profile")
            raise UserError(
                f"{format_option('digital', True)} simulates no print, so it conflicts with "
                f"{option}.\nOmit one of them."
            )
        if digital:
            range_overrides = range_overrides | {"digital": True}
        is_paper_preset = preset == "paper"
        default_features = PAPER_FEATURE_MODEL if is_paper_preset else DEFAULT_OPTIMIZATION.features
        optimization = OptimizationSettings(
            method=method,
            preset=preset,
            success=success,
            max_seconds=max_seconds,
            seed=seed,
            prior="none" if prior is None else str(prior),
            features=features or default_features,
        )
        max_size_mm = _parse_optional_size(max_size, "max_size")
        if max_size_mm and likeness is None:
            likeness = DEFAULT_MIN_SSIM
        if max_size_mm and is_paper_preset:
            raise UserError(
                f"{format_option('max_size', max_size)} conflicts with "
                f"{format_option('preset', preset)}, which has no size search.\nOmit one of them."
            )
        return cls(
            optimization=optimization,
            ranges=build_transform_ranges(preset, range_overrides),
            range_overrides=range_overrides,
            size_mm=_parse_optional_size(size, "size"),
            max_size_mm=max_size_mm,
            wrap_mm=_parse_optional_size(wrap, "wrap"),
            min_ssim=validate_min_ssim(likeness, optimization),
            paper=paper,
            profile=None if profile is None else load_profile(profile),
        )

    def validate_widths(self, artwork: Artwork) -> None:
        """Raise `UserError` if a sticker of `artwork` would not fit the page or the cylinder."""
        for width_mm in filter(None, (self.size_mm, self.max_size_mm)):
            compute_layout(width_mm, artwork.aspect, self.paper)
            create_surface(width_mm, self.wrap_mm)

    def build_inputs(
        self,
        photos: ObjectPhotos,
        artwork: Artwork,
        model: Ensemble,
        *,
        label: str | int | None,
        target: str | int | None,
        is_masked: bool,
        directory: Path,
    ) -> RunInputs:
        """Return the run's inputs. The paths in its settings are relative to `directory`."""
        size_mm = self.size_mm or photos.width_mm or parse_size_mm(DEFAULT_SIZE)
        compute_layout(size_mm, artwork.aspect, self.paper)  # A marker's width must also fit.
        has_profile = self.profile is not None
        settings = RunSettings(
            search=self.optimization,
            transforms=self.ranges,
            size_mm=size_mm,
            paper=self.paper,
            masked=is_masked,
            profiled=has_profile,
            wrap_mm=self.wrap_mm,
            least_likeness=self.min_ssim,
            max_size_mm=self.max_size_mm,
            judged_on_print=has_profile or None,
            **get_model_settings(model, directory),
        )
        return build_first_round_inputs(
            photos,
            artwork,
            self.profile,
            settings,
            range_overrides=self.range_overrides,
            label=label,
            target=target,
            preprocessing=model.preprocessing,
        )


def _parse_optional_size(size: str | float | None, keyword: str) -> float | None:
    return None if size is None else parse_size_mm(size, keyword)
