"""The file names of a run directory, its `run.json`, and the results of `score`."""

import os
from datetime import date
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_serializer, field_validator

from physpatch.config import (
    MIN_RECOGNIZABLE_SSIM,
    InputSize,
    OptimizationSettings,
    PaperSize,
    Region,
    ResizeMode,
    TransformRanges,
)
from physpatch.formatting import decode_filename
from physpatch.schemas import migrations
from physpatch.schemas.display import Result
from physpatch.schemas.records import (
    BoxSource,
    ClassLabel,
    ObjectiveRecord,
    PhotoFingerprint,
    Placement,
    Prediction,
    Rate,
    Record,
    build_patch_rows,
    optional_field,
)
from physpatch.units import Interpolation

RUN_FILENAME = "run.json"
PATCH_FILENAME = "patch.png"
UNSCORED_PATCH_FILENAME = "patch-unscored.png"
PREVIOUS_PATCH_FILENAME = "previous.png"
ARTWORK_FILENAME = "artwork.png"
MASK_FILENAME = "mask.png"
PROFILE_FILENAME = "profile.json"
PDF_FILENAME = "patch.pdf"
REPORT_FILENAME = "report.html"

MAX_OCCLUDED_FRACTION = 0.5  # A patch that occludes more of the object's box counts as occlusion.
MIN_EFFECTIVE_SUCCESS_RATE = 0.5  # Below this rate, `Run.has_low_similarity` is always False.

StopReason = Literal["converged", "out of reach", "step limit", "time limit"]


def get_background_filename(index: int) -> str:
    """Return the path of a stored photo, relative to the run directory."""
    return f"backgrounds/{index:03}.jpg"


class ModelReference(Record):
    """How to find and recognise one of a run's models.

    Attributes:
        name: A hub or architecture name, a path relative to the run or to `~`, or a code name.
        signature: A summary of the model's outputs on fixed probe images.
        checksum: The SHA-256 of the model's file, or of its weights if it has no file.
    """

    name: str
    kind: Literal["hub", "folder", "file", "weights", "code"]
    signature: list[float] | None = optional_field()
    checksum: str | None = optional_field()


class RunSettings(Record):
    """The options of a run. Those from `resize` to `interpolation` are `load_model` keywords.

    Attributes:
        search: The optimisation settings.
        transforms: The EOT ranges.
        size_mm: The printed width of the patch.
        masked: Whether the run has a `MASK_FILENAME`.
        profiled: Whether the run has a printer profile in `PROFILE_FILENAME`.
        runtime_defaults: Whether a detector or ONNX file took its defaults from its own runtime
            and metadata. If not, a detector used confidence 0.5, NMS IoU 0.7 (0.45 with
            objectness) and 640 px.
        wrap_mm: The diameter of the cylinder that the patch is wrapped around.
        least_likeness: The minimum SSIM between the patch and the artwork.
        max_size_mm: The limit of the size search, if one chose `size_mm` and the scale range.
        judged_on_print: Whether similarity was measured after applying the printer profile.
    """

    search: OptimizationSettings
    transforms: TransformRanges
    size_mm: float
    paper: PaperSize
    masked: bool
    profiled: bool
    resize: ResizeMode | None
    input_size: InputSize | None
    classes: tuple[str, ...] | None
    weights: str | None = optional_field()
    normalize: str | None = optional_field()
    bgr: bool | None = optional_field()
    multi_label: bool | None = optional_field()
    defence: str | None = optional_field()
    threshold: float | None = optional_field()
    nms_iou: float | None = optional_field()
    crop_pct: float | None = optional_field()
    interpolation: Interpolation | None = optional_field()
    runtime_defaults: bool | None = optional_field()
    wrap_mm: float | None = optional_field()
    least_likeness: float | None = optional_field()
    max_size_mm: float | None = optional_field()
    judged_on_print: bool | None = optional_field()

    @field_validator("transforms", mode="before")
    @classmethod
    def _parse_ranges(cls, value: Any) -> Any:
        return migrations.fill_neutral_ranges(value) if isinstance(value, dict) else value

    @field_serializer("transforms")
    def _serialize_ranges(self, ranges: TransformRanges) -> dict[str, Any]:
        return migrations.omit_neutral_ranges(ranges)


class BackgroundRecord(Record):
    """One of a run's photos.

    Attributes:
        answer: The model's prediction for the unpatched photo.
        origin: The photo's fingerprint, if it shows the sticker of an earlier round.
        held_out: Whether the photo is in the test split.
        box: The object's box, in fractions of the photo.
        is_correct: Whether the model classifies the unpatched photo correctly.
    """

    file: str
    answer: Prediction
    placement: Placement | None
    origin: PhotoFingerprint | None
    held_out: bool | None = optional_field()
    box: Region | None = optional_field()
    box_source: BoxSource | None = optional_field()
    is_correct: bool | None = optional_field()
    thumbnail_hash: str | None = optional_field()


class PhotoRate(Rate):
    """The attack success rate over the EOT views of one photo.

    Attributes:
        mean_margin: The mean margin over those views, in logits.
        occluded_fraction: The fraction of the object's box that the patch occludes.
        held_out: Whether the photo is in the test split.
        is_infeasible: Whether no patch succeeded on it, so that the final optimisation skipped it.
    """

    file: str
    mean_margin: float
    occluded_fraction: float | None
    held_out: bool
    is_infeasible: bool

    @property
    def remark(self) -> str:
        """The caveats that apply to this photo, separated by commas."""
        remarks = []
        if self.is_infeasible:
            remarks.append("no patch works")
        if (self.occluded_fraction or 0) > MAX_OCCLUDED_FRACTION:
            remarks.append("occlusion")
        if self.held_out:
            remarks.append("test photo")
        return ", ".join(remarks)


class ClassRate(Rate):
    """The attack success rate over the scored images of one class in a dataset.

    Attributes:
        clean_accuracy: The accuracy on that class's unpatched images, scored or not.
    """

    label: ClassLabel
    clean_accuracy: Rate


class DatasetRecord(Record):
    """How a dataset's images were used. A rate on a dataset counts each image as one trial.

    Attributes:
        training_count: The images that a universal patch was optimised on.
        skipped: The number of images that were neither optimised on nor scored, for each reason.
        training_checksums: The concatenated checksums of the training images, which `score` skips.
    """

    training_count: int
    skipped: dict[str, int]
    training_checksums: str | None = optional_field()


class Controls(Record):
    """The control rates, measured in the same EOT views as the patch.

    Attributes:
        bare: The attack success rate with no patch.
        artwork: The attack success rate of the unmodified artwork.
        previous: That of the previous round's patch. In a first round with a defence, that of a
            patch optimised without the defence.
        undefended: That first-round reference patch, against the undefended model.
        clean_accuracy: The accuracy on the unpatched photos themselves.
        accuracy: With a defence, the defended model's accuracy on unpatched views.
        undefended_accuracy: The undefended model's accuracy on those views.
    """

    bare: Rate
    artwork: Rate
    previous: Rate | None = optional_field()
    undefended: Rate | None = optional_field()
    clean_accuracy: Rate | None = optional_field()
    accuracy: Rate | None = optional_field()
    undefended_accuracy: Rate | None = optional_field()


class SimulatedScore(Result, Rate):
    """The attack success rate of a saved patch under EOT.

    Attributes:
        made: The date of scoring.
        aim: The objective.
        test_rate: The rate over the views of the test split, if there is one.
        dataset: Set, like `per_class`, if the patch was scored on a labelled dataset.
        occluded_fraction: The mean fraction of the object's box that the patch occludes.
        any_wrong: For a targeted attack, the untargeted success rate.
        taken_for: The most frequent incorrect prediction.
        notes: Warnings, the most important first.
    """

    simulated: Literal[True] = True
    made: date | None = optional_field()
    aim: ObjectiveRecord
    controls: Controls
    per_model: list[Rate]
    per_photo: list[PhotoRate] | None = optional_field()
    test_rate: Rate | None = optional_field()
    dataset: DatasetRecord | None = optional_field()
    per_class: list[ClassRate] | None = optional_field()
    occluded_fraction: float | None = optional_field()
    any_wrong: Rate | None = optional_field()
    taken_for: ClassLabel | None = optional_field()
    notes: list[str]
    models: list[ModelReference]

    @property
    def is_occlusion(self) -> bool:
        return (self.occluded_fraction or 0) > MAX_OCCLUDED_FRACTION

    @property
    def previous_title(self) -> str:
        """The heading of `controls.previous`."""
        return "Previous round's patch"

    @property
    def control_name(self) -> str:
        """The image that `controls.artwork` is the rate of."""
        return "unmodified artwork"

    @property
    def trial_unit(self) -> str:
        return "images" if self.dataset else "views"

    @property
    def scores(self) -> list[tuple[str, Rate]]:
        """Every rate that has trials, with its heading."""
        model_names = [model.name for model in self.models]
        rows = [
            *build_patch_rows(self, model_names, self.per_model, self.any_wrong),
            ("Patch, test photos only", self.test_rate),
            (self.previous_title, self.controls.previous),
            (f"Control: {self.control_name}", self.controls.artwork),
            ("Control: unpatched object", self.controls.bare),
        ]
        return [(heading, rate) for heading, rate in rows if rate and rate.n]

    def describe_result(self) -> str:
        return (
            f"{self.aim.summary}: {self.brief} simulated success, "
            f"{self.controls.artwork.brief} for the {self.control_name}"
        )

    def list_display_rows(self) -> list[tuple[str, str]]:
        return [(heading, rate.brief) for heading, rate in self.scores]


class ScoreResult(SimulatedScore):
    """The result of `score`: a patch against any model, on any photos.

    Attributes:
        own: The attack success rate in the original run. It is None if the patch is an image.
        is_own_model: Whether the model and its preprocessing are those of the original run.
        photos: The names of the photos. It is empty for a dataset.
        transforms: The EOT ranges, for a dataset.
    """

    format_version: int = migrations.SCORE_FORMAT_VERSION
    own: Rate | None
    is_own_model: bool
    photos: list[str]
    transforms: TransformRanges | None = optional_field()

    @property
    def control_name(self) -> str:
        return super().control_name if self.own else "patch with shuffled pixels"

    @property
    def scores(self) -> list[tuple[str, Rate]]:
        original_rows = [("Patch, in the original run", self.own)] if self.own else []
        return [*super().scores, *original_rows]


class Similarity(Record):
    """The mean SSIM and the mean CIEDE2000 difference between a patch and its artwork.

    Attributes:
        ssim_p5: The 5th percentile of the SSIM map. It is None in a run from before 0.5.0.
    """

    ssim: float
    ssim_p5: float | None = optional_field()
    colour_error: float

    @property
    def summary(self) -> str:
        percentile = "" if self.ssim_p5 is None else f" (5th percentile {self.ssim_p5:.2f})"
        return f"SSIM {self.ssim:.2f}{percentile}, colour error {self.colour_error:.1f}"


class HistoryPoint(Record):
    """One point of the optimisation curves.

    Attributes:
        success_rate: The attack success rate over the latest training views.
        distance: The distance from the artwork, in the metric of the run's method.
    """

    step: int
    seconds: float
    success_rate: float
    distance: float


class Run(SimulatedScore):
    """A finished run. Its top-level rate is the simulated score of the saved patch.

    Attributes:
        folder: The run directory, which is not stored.
        round: 1 for `optimize`, and one more for each `refine`.
        goal_reached: Whether the patch met the target success rate.
        likeness: The similarity between the patch and the artwork.
        previous_likeness: That similarity for the patch in `PREVIOUS_PATCH_FILENAME`.
        object_size: For a detector, the median width and height of the object, in patch widths.
        critical_widths_mm: In an audit, the smallest successful width for each restart, photo
            and view, or None if it exceeds the size limit.
        is_attack_effective: In an audit, whether the perturbation raised the margins at all.
        stopped: Why the optimisation stopped.
        sweeps: For each swept EOT parameter, its values and their attack success rates.
        artwork_by_scale: The scale sweep of the unmodified artwork, as a control.
    """

    folder: Path = Field(exclude=True)
    format_version: int = migrations.RUN_FORMAT_VERSION
    physpatch_version: str
    round: int
    goal_reached: bool
    likeness: Similarity
    previous_likeness: Similarity | None = optional_field()
    settings: RunSettings
    backgrounds: list[BackgroundRecord]
    object_size: tuple[float, float] | None = optional_field()
    critical_widths_mm: list[list[list[float | None]]] | None = optional_field()
    is_attack_effective: bool | None = optional_field()
    device: str
    steps: int
    seconds: float
    stopped: StopReason
    sweeps: dict[str, list[tuple[float, Rate]]]
    artwork_by_scale: list[tuple[float, Rate]] | None = optional_field()
    history: list[HistoryPoint]

    def describe_result(self) -> str:
        return f"{super().describe_result()}, SSIM {self.likeness.ssim:.2f}"

    @property
    def is_universal(self) -> bool:
        return self.dataset is not None

    @property
    def has_low_similarity(self) -> bool:
        """Whether a run with the default method succeeded only at an unrequested low SSIM."""
        optimization = self.settings.search
        uses_default_method = (
            optimization.method == "diff-phys" and optimization.preset == "default"
        )
        return (
            uses_default_method
            and self.round == 1
            and self.settings.least_likeness is None
            and self.likeness.ssim < MIN_RECOGNIZABLE_SSIM
            and self.success_rate >= MIN_EFFECTIVE_SUCCESS_RATE
        )

    @property
    def title(self) -> str:
        """The text that identifies this run on its printed pages."""
        # Unlike `Path.resolve`, `os.path.realpath` accepts a circular symbolic link.
        directory_name = Path(os.path.realpath(self.folder)).name
        return decode_filename(f"Run {directory_name}, round {self.round}: {self.aim.summary}")

    @property
    def held_out(self) -> int:
        """The number of photos in the test split."""
        return sum(bool(background.held_out) for background in self.backgrounds)

    @property
    def previous_title(self) -> str:
        return super().previous_title if self.round > 1 else "Patch optimised without the defence"

    @property
    def patch(self) -> Path:
        return self.folder / PATCH_FILENAME

    @property
    def artwork(self) -> Path:
        return self.folder / ARTWORK_FILENAME

    @property
    def pdf(self) -> Path:
        return self.folder / PDF_FILENAME

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILENAME
