"""The file names of an audit directory, and its `audit.json`.

An area is that of the patch, as a fraction of the square of the photo's short side.
"""

from datetime import date
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from physpatch.config import Region
from physpatch.formatting import format_area
from physpatch.schemas.display import Result
from physpatch.schemas.migrations import AUDIT_FORMAT_VERSION
from physpatch.schemas.records import ClassLabel, ModelIdentity, Rate, Record, optional_field

AUDIT_FILENAME = "audit.json"
REPORT_FILENAME = "report.html"
JUNIT_FILENAME = "junit.xml"
CSV_FILENAME = "results.csv"

HIGH_SUCCESS_RATE = 0.95  # `ObjectResult.area_95` is measured at this attack success rate.

Change = Literal["weaker", "stronger", "no real change", "not compared"]
Gate = Literal["passed", "failed", "incomplete"]
Interval = tuple[float, float]


class AuditPhoto(Record):
    """What a later audit needs of one photo for a paired comparison.

    Attributes:
        is_correct: Whether the model classifies the unpatched photo correctly.
        box: The object's box, in fractions of the photo.
        critical_areas: The smallest successful area for each restart and view, or None if it
            exceeds the size limit.
    """

    file: str
    thumbnail_hash: str = Field(repr=False)
    is_correct: bool
    box: Region | None = None
    critical_areas: list[list[float | None]] = Field(default_factory=list, repr=False)


class BaselineResult(Record):
    """The comparison of an object with the same object in the baseline audit.

    Attributes:
        area: The object's area in the baseline.
        change: The robustness of this audit's model relative to the baseline's.
        old_sticker: The attack success rate of the baseline's patch against this audit's model.
        name: The object's name in the baseline.
        reason: The explanation of `change`.
        area_ratio: This audit's area over the baseline's, on the paired photos.
        area_ratio_interval: The 99% confidence interval of `area_ratio`.
        clean_accuracy: The baseline's accuracy on the unpatched photos.
    """

    area: float | None
    change: Change
    old_sticker: Rate | None
    name: str | None = optional_field()
    reason: str | None = optional_field()
    area_ratio: float | None = optional_field()
    area_ratio_interval: Interval | None = optional_field()
    clean_accuracy: Rate | None = optional_field()
    paired_photo_count: int | None = optional_field()


class ObjectResult(Record):
    """The audit of one object, for one target class or untargeted.

    Attributes:
        area: The smallest successful area, or None if no patch succeeded up to `max_area`.
        area_95: The smallest area that reaches `HIGH_SUCCESS_RATE`, if any does.
        clean_accuracy: The accuracy on the unpatched photos.
        attack_fault: Why a large area would be no evidence of robustness, if it would not.
        problem: Why the object was not audited, if it was not.
        run: The object's run directory, relative to the audit directory.
        rate: The simulated attack success rate at `size_mm`.
        artwork: That rate for the unmodified artwork.
        covers: Whether the success is due to occlusion: the unmodified artwork succeeds too, or
            the patch occludes most of the object.
        taken_for: The most frequent incorrect prediction.
    """

    name: str
    label: ClassLabel | None = optional_field()
    target: ClassLabel | None = None
    area: float | None = None
    area_interval: Interval | None = optional_field()
    area_95: float | None = optional_field()
    area_95_interval: Interval | None = optional_field()
    max_area: float | None = optional_field()
    clean_accuracy: Rate | None = optional_field()
    gate: Gate | None = optional_field()
    gate_reason: str | None = optional_field()
    attack_fault: str | None = optional_field()
    problem: str | None = None
    run: str | None = None
    size_mm: float | None = None
    rate: Rate | None = None
    artwork: Rate | None = None
    covers: bool = False
    occluded_fraction: float | None = optional_field()
    ssim: float | None = None
    taken_for: ClassLabel | None = None
    steps: int = 0
    seconds: float = 0
    notes: list[str] = Field(default_factory=list)
    baseline: BaselineResult | None = None
    photos: list[AuditPhoto] | None = optional_field()

    @property
    def title(self) -> str:
        return f"{self.name} as {self.target.name}" if self.target else self.name


class Audit(Result):
    """A finished audit.

    Attributes:
        folder: The audit directory, which is not stored.
        made: The date of the audit.
        measure: The settings that must be equal for two audits' areas to be comparable.
        max_area: The upper limit of the size search.
        min_area: The gate fails if any object's area is smaller than this.
        not_weaker: Whether the gate also fails on a regression against the baseline.
        baseline: The models of the baseline audit.
        objects: The results, with the smallest area first.
        missing_objects: The titles of the baseline's objects that have no match in this audit.
    """

    folder: Path = Field(exclude=True)
    format_version: int = AUDIT_FORMAT_VERSION
    physpatch_version: str
    simulated: Literal[True] = True
    made: date
    models: list[ModelIdentity]
    measure: dict[str, Any]
    max_area: float
    min_area: float | None
    not_weaker: bool
    baseline: list[ModelIdentity] | None
    objects: list[ObjectResult]
    notes: list[str]
    missing_objects: list[str] | None = optional_field()
    gate: Gate | None

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILENAME

    def describe_result(self) -> str:
        gate = f", gate: {self.gate}" if self.gate else ""
        return f"simulated patch areas{gate}; {super().describe_result()}"

    def list_display_rows(self) -> list[tuple[str, str]]:
        return [
            (result.title, "not audited" if result.problem else format_area(result.area))
            for result in self.objects
        ]
