"""The settings that all objects of an audit share, and their validation."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from physpatch.config import (
    OptimizationSettings,
    PaperSize,
    TransformRanges,
    build_transform_ranges,
    validate_min_ssim,
)
from physpatch.imaging.artwork import Artwork
from physpatch.io.annotations import AnnotationIndex
from physpatch.io.fingerprints import compute_checksum
from physpatch.models.ensemble import Ensemble
from physpatch.models.manifest import build_model_manifest, compute_network_fingerprint
from physpatch.printing.layout import compute_layout
from physpatch.runs.audit.areas import AREA_DECIMALS, compute_patch_area
from physpatch.runs.inputs import RunPolicy, validate_max_size
from physpatch.runs.model_records import get_model_settings
from physpatch.schemas.profiles import PrinterProfile
from physpatch.schemas.runs import RunSettings

# An audit's area is a quantile over all photos, so no photo is excluded or held out. Two audits
# are compared view by view, so the width has no safety margin. Only the mean SSIM is constrained,
# which gives the stronger attack.
AUDIT_POLICY = RunPolicy(
    keep_undetected_photos=True,
    hold_out_test_photos=False,
    exclude_infeasible_photos=False,
    use_calibrated_ranges=True,
    limit_worst_region=False,
    restart_count=3,  # This is the smallest count that gives a usable variance.
    round_width_up=False,
)


@dataclass(frozen=True)
class AuditConfig:
    """The inputs of an audit, other than its objects, model and gate.

    Attributes:
        range_overrides: The fields of `TransformRanges` that the user set.
        size_mm: The printed width to which the `scale` range corresponds.
        max_size_mm: The upper limit of the size search.
    """

    artwork: Artwork
    profile: PrinterProfile | None
    annotations: AnnotationIndex | None
    optimization: OptimizationSettings
    range_overrides: Mapping[str, Any]
    size_mm: float
    max_size_mm: float
    min_ssim: float
    paper: PaperSize

    def __post_init__(self) -> None:
        max_scale = self.ranges.scale[1]
        compute_layout(self.max_size_mm, self.artwork.aspect, self.paper)
        validate_max_size(self.max_size_mm, max_scale / self.size_mm)
        validate_min_ssim(self.min_ssim, self.optimization)

    @cached_property
    def ranges(self) -> TransformRanges:
        return build_transform_ranges("default", self.range_overrides)

    @property
    def max_area(self) -> float:
        """The patch's area at `max_size_mm`, as a fraction of the photo's short side squared."""
        area = compute_patch_area(self.artwork, self.ranges.scale)
        return round(area * (self.max_size_mm / self.size_mm) ** 2, AREA_DECIMALS)

    @cached_property
    def measure(self) -> dict[str, Any]:
        """The values that must be equal in two audits for their areas to be comparable."""
        return {
            "artwork": compute_checksum((255 * self.artwork.to_rgba()).round()),
            "profile": self.profile and compute_checksum(self.profile.to_json()),
            "likeness": self.min_ssim,
            "success": self.optimization.success,
            "views": compute_checksum(self.ranges.model_dump_json()),
            "boxes": self.annotations is not None,
        }

    def build_manifest(self, model: Ensemble) -> dict[str, Any]:
        """Return the values that must be unchanged to resume the audit."""
        optimization = self.optimization
        prior_fingerprint = compute_network_fingerprint(optimization.prior)
        settings = [
            self.size_mm,
            self.max_size_mm,
            self.paper,
            optimization.seed,
            prior_fingerprint,
        ]
        return {
            **self.measure,
            "settings": settings,
            "max_seconds": optimization.max_seconds,
            **build_model_manifest(model),
        }

    def build_run_settings(self, model: Ensemble, run_directory: Path) -> RunSettings:
        has_profile = self.profile is not None
        return RunSettings(
            search=self.optimization,
            transforms=self.ranges,
            size_mm=self.size_mm,
            paper=self.paper,
            masked=False,
            profiled=has_profile,
            least_likeness=self.min_ssim,
            max_size_mm=self.max_size_mm,
            judged_on_print=has_profile or None,
            **get_model_settings(model, run_directory),
        )
