"""The result of `optimize_patch`."""

from pathlib import Path

from torch import Tensor

from physpatch.io.files import PathLike
from physpatch.io.global_state import isolate_global_state
from physpatch.io.output_directory import reserve_directory
from physpatch.reporting.pages import render_patch_summary
from physpatch.runs.create import ScoredPatch, save_scored_patch
from physpatch.runs.save import save_images
from physpatch.schemas.runs import Run


class PatchResult:
    """An optimised patch with its simulated score. The other attributes are those of `Run`.

    Attributes:
        patch: The scored patch: 8-bit values, with the artwork's shape, dtype and device.
        success_rate: The simulated attack success rate, on views that were not trained on.
        interval: Its 95% interval, over new photos and other printers.
        controls: The rates of the unmodified artwork and of the unpatched object.
        likeness: The SSIM and the colour error between the patch and the artwork.
        notes: Warnings, the most important first.
    """

    def __init__(self, patch: Tensor, scored_patch: ScoredPatch) -> None:
        self._scored_patch = scored_patch
        run = scored_patch.run
        self.patch = patch
        self.success_rate = run.success_rate
        self.interval = run.interval
        self.n = run.n
        self.aim = run.aim
        self.controls = run.controls
        self.per_photo = run.per_photo
        self.goal_reached = run.goal_reached
        self.likeness = run.likeness
        self.notes = run.notes
        self.steps = run.steps
        self.seconds = run.seconds
        self.stopped = run.stopped
        self.history = run.history

    @isolate_global_state
    def save(self, out: PathLike) -> Run:
        """Write a run to the new or empty directory `out`, as `optimize` does, and return it."""
        directory = Path(out)
        with reserve_directory(directory):
            save_images(self._scored_patch.inputs, self._scored_patch.patch, directory)
            return save_scored_patch(self._scored_patch, directory)

    def __repr__(self) -> str:
        return f"PatchResult({self._scored_patch.run.describe_result()})"

    def _repr_html_(self) -> str:
        scored_patch = self._scored_patch
        return render_patch_summary(
            scored_patch.run, scored_patch.inputs.artwork, scored_patch.patch
        )
