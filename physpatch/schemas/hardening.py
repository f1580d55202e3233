"""The files and the result of `harden`."""

from pathlib import Path

from pydantic import Field

from physpatch.config import HardeningSettings
from physpatch.formatting import format_area
from physpatch.schemas.display import Result
from physpatch.schemas.migrations import HARDENING_FORMAT_VERSION
from physpatch.schemas.records import ModelIdentity, Rate, Record

WEIGHTS_FILENAME = "model.safetensors"
CLASSES_FILENAME = "classes.txt"
REPORT_FILENAME = "report.html"
RESULTS_FILENAME = "results.json"


class AreaPoint(Record):
    """The simulated error rates on the validation images, with patches of one size.

    Attributes:
        area: The patch's area, over the square of the input's short side.
        before: Fresh patches against the original model.
        after: Fresh patches against the hardened model.
        transferred: The patches of `before`, against the hardened model.
        control_before, control_after: Random patches against each model.
    """

    area: float
    before: Rate
    after: Rate
    transferred: Rate
    control_before: Rate
    control_after: Rate

    @property
    def strongest_after(self) -> Rate:
        """The highest rate of any attack on the hardened model."""
        rates = self.after, self.transferred, self.control_after
        return max(rates, key=lambda rate: rate.success_rate)

    @property
    def is_gradient_masked(self) -> bool:
        """Whether patches from another model beat the white-box ones by more than chance."""
        return self.transferred.success_rate > self.after.interval[1]

    @property
    def transfer_advantage(self) -> float:
        """The transferred patches' success rate minus that of the white-box ones."""
        return self.transferred.success_rate - self.after.success_rate


class CriticalArea(Record):
    """The area at which the attack reaches 50% success.

    Attributes:
        area: The interpolated area or, if that lies outside the tested areas, the nearest of them.
        bound: "below" or "above" in the latter case, and otherwise None.
    """

    area: float
    bound: str | None

    @property
    def summary(self) -> str:
        return f"{self.bound or ''} {format_area(self.area)}".strip()


class HardeningResult(Result):
    """The result of `harden`. Every figure is measured on the saved weights.

    Attributes:
        folder: The output directory, which is not stored.
        models: The original model and the hardened one.
        settings: The settings, with the defaults resolved.
        accuracy_before, accuracy_after: The clean accuracy on the validation images.
        interpolation: The trained weights' fraction in the saved ones. Below 1, the original
            weights are mixed in to meet `max_accuracy_drop`.
        attacked_class_count: The number of classes in `curve`, each with its own patch.
        audit_commands: The audit of the original model, and the one that compares the hardened.
    """

    folder: Path = Field(exclude=True)
    format_version: int = HARDENING_FORMAT_VERSION
    physpatch_version: str
    simulated: bool = True
    models: list[ModelIdentity]
    settings: HardeningSettings
    steps: int
    accuracy_before: Rate
    accuracy_after: Rate
    interpolation: float
    area_before: CriticalArea
    area_after: CriticalArea
    is_gradient_masked: bool
    attacked_class_count: int
    curve: list[AreaPoint]
    audit_commands: list[str]
    notes: list[str]

    @property
    def weights(self) -> Path:
        return self.folder / WEIGHTS_FILENAME

    @property
    def report(self) -> Path:
        return self.folder / REPORT_FILENAME

    def list_display_rows(self) -> list[tuple[str, str]]:
        return [
            (
                "Simulated area at 50% success",
                f"{self.area_before.summary} before, {self.area_after.summary} after",
            ),
            (
                "Clean accuracy",
                f"{self.accuracy_before.brief} before, {self.accuracy_after.brief} after",
            ),
        ]
