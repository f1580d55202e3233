"""Progress reporting: a bar if stderr is a terminal, and otherwise periodic log lines."""

import logging
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from physpatch.formatting import format_duration

log = logging.getLogger(__name__)

LOG_INTERVAL_S = 10

Item = TypeVar("Item")

# Markup is disabled, so that brackets in file names and class names are printed literally.
stderr_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def create_progress_bar(*, custom_eta: bool = False, disable: bool = False) -> Progress:
    """Return a transient progress bar on stderr, which is disabled if that is not a terminal.

    Args:
        custom_eta: Show each task's `eta` field instead of rich's estimate of the remaining time.
        disable: Disable the bar on a terminal too.
    """
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[eta]}") if custom_eta else TimeRemainingColumn(),
        console=stderr_console,
        transient=True,
        refresh_per_second=2,
        disable=disable or not stderr_console.is_terminal,
    )


def track_progress(items: Sequence[Item], title: str) -> Iterator[Item]:
    """Yield `items` with a progress bar or, without a terminal, a log line at intervals."""
    start_time = last_log_time = time.perf_counter()
    with create_progress_bar() as bar:
        for completed_count, item in enumerate(bar.track(items, description=title), 1):
            yield item
            now = time.perf_counter()
            # Completion is always logged if the whole loop took longer than one interval.
            interval_start = start_time if completed_count == len(items) else last_log_time
            if bar.disable and now - interval_start > LOG_INTERVAL_S:
                remaining_s = (now - start_time) * (len(items) / completed_count - 1)
                log.info(
                    "%s: %.0f%% done, about %s left",
                    title,
                    100 * completed_count / len(items),
                    format_duration(remaining_s),
                )
                last_log_time = now
