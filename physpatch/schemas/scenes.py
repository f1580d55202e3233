"""The `scene.json` that `capture` writes beside its photos."""

from collections.abc import Sequence

from physpatch.errors import UserError, format_option
from physpatch.schemas.display import Result
from physpatch.schemas.migrations import SCENE_FORMAT_VERSION, has_explicit_label
from physpatch.schemas.records import ClassLabel, Prediction, Record

SCENE_FILENAME = "scene.json"


class CapturedPhoto(Record):
    """One photo of the unpatched object.

    Attributes:
        answer: The model's prediction.
        problem: Why the photo is a poor background, if it is.
    """

    file: str
    answer: Prediction
    problem: str | None
    has_marker: bool = False


class CaptureResult(Result):
    """The result of `capture`.

    Attributes:
        n: The number of photos.
        label_given: Whether the user specified `label`, in which case `optimize` uses it too.
    """

    format_version: int = SCENE_FORMAT_VERSION
    n: int
    label: ClassLabel
    label_given: bool | None = None
    models: list[str]
    photos: list[CapturedPhoto]

    def describe_result(self) -> str:
        warning_count = sum(bool(photo.problem) for photo in self.photos)
        return f"{self.n} photos of '{self.label.name}', {warning_count} with a warning"

    def list_display_rows(self) -> list[tuple[str, str]]:
        return [(photo.file, photo.problem or photo.answer.summary) for photo in self.photos]


def find_explicit_label(captures: Sequence[CaptureResult]) -> ClassLabel | None:
    """Return the class that `capture --label` stored in `captures`, if any.

    Raises:
        UserError: If they store different classes.
    """
    labels = {
        capture.label.name: capture.label for capture in captures if has_explicit_label(capture)
    }
    if len(labels) > 1:
        names = " and ".join(f"'{name}'" for name in sorted(labels))
        raise UserError(
            f"These photos were captured with different labels: {names}.\n"
            f"Use photos of one object, or set {format_option('label')}."
        )
    return next(iter(labels.values()), None)
