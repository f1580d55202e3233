"""The optimiser's outer loop, with progress reporting and checkpoints."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from physpatch.errors import UserError, format_option
from physpatch.formatting import format_duration
from physpatch.imaging.conversion import encode_image, to_image
from physpatch.io.checkpoints import read_checkpoint, write_checkpoint
from physpatch.io.files import write_atomically
from physpatch.io.output_directory import OutputDirectory
from physpatch.patch.base import BaseOptimizer, OptimizationResult, Steps
from physpatch.progress import LOG_INTERVAL_S, create_progress_bar
from physpatch.schemas.runs import UNSCORED_PATCH_FILENAME

log = logging.getLogger(__name__)

CHECKPOINT_INTERVAL_S = 10
PROGRESS_EPSILON_S = 1e-3  # This keeps the progress bar's total above its completed value.
STAGE_TITLES = {"attack": "Attack", "validate": "Validation", "paper": "Paper preset"}


@dataclass(frozen=True)
class CheckpointDriver:
    """An `OptimizerDriver` that shows progress, and resumes from the checkpoint of each name.

    The checkpoint and a preview are written periodically, at the end, and on any exception.

    Attributes:
        output_directory: The run's directory, whose lock the caller holds.
        job_name: Set if other jobs run in lockstep. They then share the log instead of a bar.
    """

    output_directory: OutputDirectory
    job_name: str | None = None

    def __call__(
        self, optimizer: BaseOptimizer, name: str, width_mm: float | None
    ) -> Steps[OptimizationResult]:
        checkpoint_file = self.output_directory.progress_directory / f"{name}.pt"
        preview_file = self.output_directory.path / UNSCORED_PATCH_FILENAME
        if checkpoint_file.exists():
            optimizer.load_state_dict(read_checkpoint(checkpoint_file))
            log.info("Resuming after step %d.", optimizer.step_count)
        save_checkpoint = partial(_save_checkpoint, optimizer, checkpoint_file, preview_file)
        try:
            try:
                yield from self._run_steps(optimizer, save_checkpoint, width_mm)
            finally:
                save_checkpoint()
        except KeyboardInterrupt:
            log.warning(
                "Interrupted. The current patch is %s. Repeat the command to resume.", preview_file
            )
            raise
        return optimizer.get_result()

    def _run_steps(
        self, optimizer: BaseOptimizer, save_checkpoint: Callable[[], None], width_mm: float | None
    ) -> Steps[None]:
        last_checkpoint_s = last_log_s = optimizer.total_seconds
        prefix = f"{self.job_name}: " if self.job_name else ""
        with create_progress_bar(custom_eta=True, disable=bool(prefix)) as progress_bar:
            task = progress_bar.add_task("Optimising", eta="")
            while not optimizer.is_finished:
                yield optimizer
                optimizer.step()
                _warn_about_paper_duration(optimizer)
                remaining_s = _estimate_remaining_seconds(optimizer)
                status = prefix + _format_status(optimizer, width_mm)
                eta = f"about {format_duration(remaining_s)} left"
                progress_bar.update(
                    task,
                    description=status,
                    completed=optimizer.elapsed_seconds,
                    total=optimizer.elapsed_seconds + remaining_s + PROGRESS_EPSILON_S,
                    eta=eta,
                )
                if progress_bar.disable and optimizer.total_seconds - last_log_s > LOG_INTERVAL_S:
                    log.info("%s, %s", status, eta)
                    last_log_s = optimizer.total_seconds
                if optimizer.total_seconds - last_checkpoint_s > CHECKPOINT_INTERVAL_S:
                    save_checkpoint()
                    last_checkpoint_s = optimizer.total_seconds


def _save_checkpoint(optimizer: BaseOptimizer, checkpoint_file: Path, preview_file: Path) -> None:
    write_checkpoint(checkpoint_file, optimizer.state_dict())
    preview = encode_image(to_image(optimizer.export_patch().to_rgba()), compress_level=1)
    with suppress(UserError):  # On Windows, an image viewer may have locked `preview_file`.
        write_atomically(preview_file, preview, replace=True)


def _estimate_remaining_seconds(optimizer: BaseOptimizer) -> float:
    """Return the optimiser's estimate, capped by the time that `max_seconds` still allows."""
    available_s = optimizer.config.max_seconds - optimizer.elapsed_seconds
    return max(min(optimizer.estimate_remaining_seconds(), available_s), 0)


def _format_status(optimizer: BaseOptimizer, width_mm: float | None) -> str:
    """Return a line such as "Attack at 143 mm: 91% success (target 95%)"."""
    title = STAGE_TITLES[optimizer.stage]
    if width_mm is not None:
        title += f" at {width_mm:g} mm"
    target_rate = optimizer.config.target_success_rate
    return f"{title}: {optimizer.success_rate:.0%} success (target {target_rate:.0%})"


def _warn_about_paper_duration(optimizer: BaseOptimizer) -> None:
    """Log the paper preset's estimated duration once, after its first step."""
    if optimizer.stage == "paper" and optimizer.step_count == 1 and not optimizer.is_finished:
        log.warning(
            "The paper preset will take about %s on this device. Set %s to stop it sooner.",
            format_duration(optimizer.estimate_remaining_seconds()),
            format_option("max_seconds"),
        )
