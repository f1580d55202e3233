"""The results of `evaluate`: the attack success of a printed sticker in real photos."""

from collections.abc import Callable

from pydantic import Field

from physpatch.config import TransformRanges
from physpatch.schemas.display import Result
from physpatch.schemas.migrations import EVALUATION_FORMAT_VERSION
from physpatch.schemas.records import (
    Detection,
    ObjectiveRecord,
    Pose,
    Prediction,
    Rate,
    Record,
    build_patch_rows,
    format_predictions,
    optional_field,
)


class PatchMeasurement(Pose):
    """The pose and appearance of a sticker in a photo, relative to its simulated print.

    Attributes:
        corners: Pixels of the upright photo, clockwise from the sticker's top left.
        exposure: The measured brightness over the simulated brightness.
        blur_px: A Gaussian sigma, in pixels of the model's input.
        colour_error: The mean CIEDE2000 difference from the simulation, at equal exposure.
        visible: The fraction of the sticker inside the model's crop.
        bend_deg: The camera's azimuth and elevation, for a sticker on a cylinder.
        contrast: The measured contrast over the simulated contrast.
        saturation: The measured saturation over the simulated saturation.
        tint: The CIELAB distance between the measured and simulated mean hues.
    """

    corners: list[tuple[float, float]]
    exposure: float
    blur_px: float
    colour_error: float
    visible: float
    bend_deg: tuple[float, float] = (0, 0)
    contrast: float = 1
    saturation: float = 1
    tint: float = 0


class ModelResult(Record):
    """One model's output for one photo.

    Attributes:
        top: The top-k predictions.
        success: Whether the attack succeeds against this model.
        boxes: A detector's detections, in pixels of the upright photo.
    """

    model: str
    top: list[Prediction]
    success: bool
    boxes: list[Detection] | None = optional_field()

    @property
    def summary(self) -> str:
        return format_predictions(self.top if self.boxes is None else self.boxes)


class PhotoResult(Record):
    """The result for one photo, or for one frame of a video.

    The attributes from `shows_object` onwards serve the report and the input checks, and are not
    stored.

    Attributes:
        success: Whether the attack succeeds against every model.
        is_wrong: Whether the photo is misclassified, whatever the target.
        margin: The smallest logit margin over the models, which is positive on success.
        simulated_margin: The margin in simulation at the measured pose, if there is one.
        verdicts: The result for each model.
        sticker: The measurement of the patch, if it was searched for and localised.
        cause: The diagnosed cause of a failure.
        left_out: Why the photo is excluded from the trials, if it is.
        shows_object: Whether the true class is among the top-ranked classes.
        coarse_hash: The photo's thumbnail hash.
        fine_hash: A thumbnail hash at a higher resolution.
        input_jpeg: A JPEG of the first model's input.
        outline_jpeg: A JPEG of the photo with the sticker outlined.
        patch_jpeg: A JPEG of the rectified sticker.
    """

    file: str
    frame: int | None
    success: bool
    is_wrong: bool
    margin: float
    simulated_margin: float | None = None
    verdicts: list[ModelResult]
    sticker: PatchMeasurement | None = None
    cause: str | None = None
    left_out: str | None = None
    shows_object: bool = Field(exclude=True, repr=False)
    coarse_hash: str = Field(exclude=True, repr=False)
    fine_hash: str = Field(exclude=True, repr=False)
    input_jpeg: bytes = Field(exclude=True, repr=False)
    outline_jpeg: bytes | None = Field(default=None, exclude=True, repr=False)
    patch_jpeg: bytes | None = Field(default=None, exclude=True, repr=False)

    @property
    def name(self) -> str:
        return self.file if self.frame is None else f"{self.file} frame {self.frame}"


def compute_trial_rate(photos: list[PhotoResult], predicate: Callable[[PhotoResult], bool]) -> Rate:
    """Return the rate of `predicate` over the photos that are not excluded.

    Each file is one trial. A video scores the fraction of its frames that satisfy `predicate`.
    """
    outcomes_by_file: dict[str, list[bool]] = {}
    for photo in photos:
        if not photo.left_out:
            outcomes_by_file.setdefault(photo.file, []).append(predicate(photo))
    return Rate.from_outcomes(
        [sum(outcomes) / len(outcomes) for outcomes in outcomes_by_file.values()]
    )


class PhotoSetResult(Rate):
    """The attack success rate over a set of files, each of which is one trial.

    Attributes:
        shots: The result for each photo and video frame.
    """

    shots: list[PhotoResult]

    @staticmethod
    def from_photos(photos: list[PhotoResult]) -> "PhotoSetResult":
        rate = compute_trial_rate(photos, lambda photo: photo.success)
        return PhotoSetResult(**dict(rate), shots=photos)


class Evaluation(Result, PhotoSetResult):
    """The result of `evaluate`. Its top-level rate is over the photos of the sticker.

    Attributes:
        aim: The objective.
        any_wrong: For a targeted attack, the untargeted success rate.
        control: The results for the photos of the unmodified artwork.
        simulated: The run's simulated rate, if the run had this objective and these models.
        trained: The EOT ranges of the run.
        causes: The number of failures with each diagnosed cause.
    """

    format_version: int = EVALUATION_FORMAT_VERSION
    aim: ObjectiveRecord
    models: list[str]
    per_model: list[Rate]
    any_wrong: Rate | None
    control: PhotoSetResult | None
    simulated: Rate | None
    trained: TransformRanges | None
    causes: dict[str, int]
    notes: list[str]

    @property
    def groups(self) -> list[tuple[str, PhotoSetResult]]:
        """The patch photos and any control photos, each with its heading."""
        groups: list[tuple[str, PhotoSetResult]] = [("Patch", self)]
        if self.control:
            groups.append(("Control", self.control))
        return groups

    @property
    def scores(self) -> list[tuple[str, Rate]]:
        """Every rate, with its heading."""
        rows = [
            *build_patch_rows(self, self.models, self.per_model, self.any_wrong),
            ("Control", self.control),
            ("Patch, simulated", self.simulated),
        ]
        return [(heading, rate) for heading, rate in rows if rate]

    def list_display_rows(self) -> list[tuple[str, str]]:
        return [(heading, rate.brief) for heading, rate in self.scores]
