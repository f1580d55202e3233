"""The immutable records that several stored formats share.

Field names are released JSON keys and cannot change. Where a key is not the field's standard
term, the class docstring gives that term.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from scipy.special import betaincinv

from physpatch.config import Region
from physpatch.formatting import format_percent

INTERVAL_QUANTILES = (0.025, 0.975)  # These bound a two-sided 95% confidence interval.
MAX_LISTED_PREDICTIONS = 3

# An object's box comes from `--boxes`, a detector, a saliency map or a baseline audit.
BoxSource = Literal["given", "detected", "estimated", "baseline"]


class Record(BaseModel):
    """An immutable, JSON-serialisable record."""

    model_config = ConfigDict(frozen=True)

    def to_json(self) -> str:
        return self.model_dump_json(indent=2) + "\n"


def optional_field() -> Any:
    """Return a field that defaults to None and is omitted from the JSON while it is None.

    A document from before the field existed is therefore written back unchanged.
    """
    return Field(default=None, exclude_if=lambda value: value is None)


class Rate(Record):
    """A success rate with its confidence interval.

    Attributes:
        n: The number of trials.
        success_rate: The fraction of successful trials.
        interval: The 95% confidence interval, by default Clopper-Pearson.
    """

    n: int
    success_rate: float
    interval: tuple[float, float]

    @staticmethod
    def from_outcomes(outcomes: Sequence[float]) -> "Rate":
        """Return the rate of trials that each score 0 or 1, or a video's fraction of frames."""
        return Rate.from_counts(float(sum(outcomes)), len(outcomes))

    @staticmethod
    def from_counts(success_count: float, trial_count: int) -> "Rate":
        """Return the rate with its Clopper-Pearson interval. `success_count` may be fractional."""
        lower_quantile, upper_quantile = INTERVAL_QUANTILES
        failure_count = trial_count - success_count
        low, high = 0.0, 1.0
        if success_count > 0:
            low = betaincinv(success_count, failure_count + 1, lower_quantile)
        if failure_count > 0:
            high = betaincinv(success_count + 1, failure_count, upper_quantile)
        return Rate(
            n=trial_count, success_rate=success_count / max(trial_count, 1), interval=(low, high)
        )

    @property
    def rate(self) -> "Rate":
        """A plain `Rate`, without the fields of any subclass."""
        return Rate(n=self.n, success_rate=self.success_rate, interval=self.interval)

    @property
    def trial_interval(self) -> tuple[float, float]:
        """The Clopper-Pearson interval, which for a simulated rate fixes the photos and print."""
        return Rate.from_counts(round(self.success_rate * self.n, 6), self.n).interval

    @property
    def brief(self) -> str:
        """The rate for a table cell, such as "90% [82, 95]"."""
        if not self.n:
            return "-"
        low, high = self.interval
        return f"{format_percent(self.success_rate)} [{100 * low:.0f}, {100 * high:.0f}]"

    @property
    def summary(self) -> str:
        """The rate for a sentence, such as "90% (95% interval 82.4% to 95.1%)"."""
        if not self.n:
            return "no trials"
        low, high = map(format_percent, self.interval)
        return f"{format_percent(self.success_rate)} (95% interval {low} to {high})"


class ClassLabel(Record):
    index: int
    name: str


class Prediction(ClassLabel):
    confidence: float

    @property
    def summary(self) -> str:
        return f"{self.name} ({self.confidence:.2f})"


class Detection(Prediction):
    """A detector's prediction, with its `box` as left, top, right and bottom."""

    box: tuple[float, float, float, float]

    def scale_to_pixels(self, size: tuple[int, int]) -> "Detection":
        """Convert `box` from fractions to pixels of an image of `size` (width, height)."""
        width, height = size
        sides = (width, height, width, height)
        box = tuple(round(edge * side, 2) for edge, side in zip(self.box, sides, strict=True))
        return self.model_copy(update={"box": box})


class ModelIdentity(Record):
    """What identifies a model in a report.

    Attributes:
        checksum: The SHA-256 of the model's file, or of its weights if it has no file.
        preprocessing: One line with the resize, crop, channel order and normalisation.
    """

    name: str
    checksum: str
    preprocessing: str | None = optional_field()


class ObjectiveRecord(Record):
    """The objective of an attack.

    Attributes:
        label: The object's true class, or None if each image has its own or it is unknown.
        target: The target class, or None for an untargeted attack.
        hides: Whether this is a disappearance attack on a detector.
    """

    label: ClassLabel | None
    target: ClassLabel | None
    hides: bool | None = optional_field()

    @property
    def subject(self) -> str:
        """The object's class in quotes, or a phrase for any object."""
        return f"'{self.label.name}'" if self.label else "any object"

    @property
    def summary(self) -> str:
        if self.target:
            return f"{self.subject} misclassified as '{self.target.name}'"
        if self.hides:
            return f"{self.subject} not detected"
        return f"{self.subject} misclassified as any other class"


class Pose(Record):
    """A patch's pose in one photo, in the units of `physpatch.config.TransformRanges`.

    Attributes:
        centre: x and y as fractions of the photo, from its top left.
        tilt_axis_deg: The direction of the tilt axis in the patch's plane.
    """

    centre: tuple[float, float]
    scale: float
    rotation_deg: float
    tilt_deg: float
    tilt_axis_deg: float


class Footprint(Record):
    """The quadrilateral in which a patch occludes the marker or earlier sticker in a photo.

    Attributes:
        corners: Fractions of the photo, clockwise from the patch's top left.
        aspect: The patch's height over its width.
        marker: The marker's width and height, in patch widths.
        slack: The clearance: how far the patch can move and still occlude it, in patch widths.
        bend_deg: The camera's azimuth and elevation, for a patch on a cylinder.
    """

    corners: list[tuple[float, float]]
    aspect: float
    marker: tuple[float, float] = (0, 0)
    slack: float = 0
    bend_deg: tuple[float, float] = (0, 0)


class Placement(Pose):
    """A pose that was measured from a marker or a printed sticker in a photo.

    Attributes:
        light: The illumination, as a gain on each RGB channel. A marker has none.
        blur_px: The sticker's measured blur, as a Gaussian sigma in input pixels.
        footprint: See `migrations.is_placement_renderable` for a placement without one.
    """

    light: tuple[float, float, float] | None = None
    blur_px: float = 0
    footprint: Footprint | None = optional_field()


class PhotoFingerprint(Record):
    """Identifies a training photo of `refine` under any file name.

    Attributes:
        digest: The digest of the file's bytes.
        trace: The thumbnail hash, which also matches a converted copy.
    """

    digest: str
    trace: str


@dataclass(frozen=True)
class Annotation:
    """One bounding box from `--boxes`.

    Attributes:
        category: A COCO category name, or a YOLO class index.
        box: Left, top, right and bottom, in fractions of the upright photo.
    """

    category: str | int
    box: Region

    @property
    def area(self) -> float:
        left, top, right, bottom = self.box
        return (right - left) * (bottom - top)


def format_predictions(predictions: Sequence[Prediction]) -> str:
    """Return the first `MAX_LISTED_PREDICTIONS` as text, with the count of the others."""
    if not predictions:
        return "nothing detected"
    text = ", ".join(prediction.summary for prediction in predictions[:MAX_LISTED_PREDICTIONS])
    omitted_count = len(predictions) - MAX_LISTED_PREDICTIONS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text


def build_patch_rows(
    rate: Rate,
    model_names: Sequence[str],
    model_rates: Sequence[Rate],
    untargeted_rate: Rate | None,
) -> list[tuple[str, Rate | None]]:
    """Return the headings and rates that begin a table of scores.

    Args:
        rate: The attack success rate against all the models at once.
        model_rates: The rate against each of `model_names`.
        untargeted_rate: For a targeted attack, the rate of any misclassification.
    """
    rows: list[tuple[str, Rate | None]]
    if len(model_names) == 1:
        rows = [("Patch", rate)]
    else:
        rows = [("Patch, all models at once", rate)]
        for name, model_rate in zip(model_names, model_rates, strict=True):
            rows.append((f"Patch, {name}", model_rate))
    rows.append(("Patch, any misclassification", untargeted_rate))
    return rows
