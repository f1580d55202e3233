"""The results of `attack`, `compare` and `augment`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import Field, SerializeAsAny

from physpatch.config import AttackSettings
from physpatch.schemas.display import Result
from physpatch.schemas.migrations import ATTACK_FORMAT_VERSION, COMPARISON_FORMAT_VERSION
from physpatch.schemas.records import ClassLabel, Prediction, Rate, Record

AttackStatus = Literal["attacked", "already wrong", "already the target", "a copy of another"]

# The Diff-PGD paper's symbol for each of its two outputs, with a description.
OUTPUT_DESCRIPTIONS = {"x^n": "within budget", "x^n_0": "purified"}


def average_metrics(rows: Iterable[dict[str, float]]) -> dict[str, float]:
    """Return the mean of each metric over the `rows` that have it."""
    columns: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            columns.setdefault(name, []).append(value)
    return {name: fmean(values) for name, values in columns.items()}


class OutputResult(Record):
    """The result for one saved PNG, measured in float32.

    Attributes:
        answer: The model's prediction.
        keeps_label: Whether the prediction is still correct.
        distortion: The distance from the clean image in each metric.
    """

    answer: Prediction
    success: bool
    keeps_label: bool
    distortion: dict[str, float]


class ImageResult(Record):
    """The result for one input image.

    Attributes:
        clean: The prediction for the clean image.
        outputs: The result for each output directory.
        shares: For a multi-norm attack, each norm of the perturbation entries assigned to it.
    """

    file: str
    status: AttackStatus
    label: ClassLabel
    clean: Prediction
    outputs: dict[str, OutputResult]
    shares: dict[str, float]
    steps: int
    seconds: float


class UnreadableFile(Record):
    file: str
    error: str


class AugmentationResult(Record):
    """The result of `augment`, with the numbers of input `images` and of images `written`."""

    images: int
    written: int
    unreadable: list[UnreadableFile]


class OutputSummary(Rate):
    """The attack success rate and mean distortion of one output, over the attacked images."""

    distortion: dict[str, float]

    @staticmethod
    def from_outputs(outputs: Sequence[OutputResult]) -> "OutputSummary":
        rate = Rate.from_outcomes([output.success for output in outputs])
        distortion = average_metrics(output.distortion for output in outputs)
        return OutputSummary(**dict(rate), distortion=distortion)


class AttackResult(Result, Rate):
    """The result of `attack`.

    Its top-level rate is that of `adversarial/`, over the correctly classified clean images.

    Attributes:
        folder: The output directory, which is not stored.
        prior: The name of the diffusion prior, if the attack uses one.
        outputs: The summary for each output subdirectory.
    """

    folder: Path = Field(exclude=True)
    format_version: int = ATTACK_FORMAT_VERSION
    attack: SerializeAsAny[AttackSettings]
    target: ClassLabel | None
    models: list[str]
    prior: str | None
    seed: int
    outputs: dict[str, OutputSummary]
    clean_accuracy: Rate
    robust_accuracy: Rate
    seconds_per_image: float
    notes: list[str]
    unreadable: list[UnreadableFile]
    images: list[ImageResult]

    @property
    def scores(self) -> list[tuple[str, Rate]]:
        """Every rate, with its heading."""
        return [
            *((f"Success of {name}/", summary) for name, summary in self.outputs.items()),
            ("Control: accuracy on clean/", self.clean_accuracy),
            ("Accuracy on adversarial/", self.robust_accuracy),
        ]

    def list_display_rows(self) -> list[tuple[str, str]]:
        return [(heading, rate.brief) for heading, rate in self.scores]


class TransferRate(Rate):
    """A rate against one `model` with one `defence`."""

    model: str
    defence: str


class ComparisonRow(OutputSummary):
    """One output of one attack. Its top-level rate is white-box and undefended.

    Attributes:
        name: The attack, followed by a key of `OUTPUT_DESCRIPTIONS` if it has two outputs.
        folder: The directory of the output's images, relative to the comparison directory.
        cells: The attack success rate for each model and defence.
    """

    name: str
    folder: str
    seconds_per_image: float
    cells: list[TransferRate]

    @property
    def title(self) -> str:
        """`name`, with a description before the paper's symbol."""
        attack, _, symbol = self.name.partition(" ")
        return f"{attack}, {OUTPUT_DESCRIPTIONS[symbol]} ({symbol})" if symbol else attack


class SuccessCurves(Record):
    """The attack success rate with early stopping.

    Attributes:
        budget: The rate at each fraction of epsilon.
        steps: The rate within each number of steps, at the full epsilon.
    """

    budget: list[tuple[float, Rate]]
    steps: list[tuple[float, Rate]]


class Comparison(Result, Rate):
    """The result of `compare`.

    Its top-level rate is the worst case: the images on which any attack succeeds within epsilon.

    Attributes:
        folder: The output directory, which is not stored.
        budgets: The epsilon of each norm.
        curves: The curves of each attack.
    """

    folder: Path = Field(exclude=True)
    format_version: int = COMPARISON_FORMAT_VERSION
    target: ClassLabel | None
    attacked_models: list[str]
    budgets: dict[str, float]
    clean_accuracy: list[TransferRate]
    rows: list[ComparisonRow]
    curves: dict[str, SuccessCurves]
    notes: list[str]

    def list_display_rows(self) -> list[tuple[str, str]]:
        return [(f"Success of {row.title}", row.brief) for row in self.rows]
