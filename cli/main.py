"""The `physpatch` command: its subcommands, process setup and top-level error handling."""

import atexit
import gc
import logging
import os
import re
import sys
import warnings
from typing import Annotated, NoReturn

import typer

import physpatch
from physpatch.errors import UserError, use_command_line_names

from . import attack, audit, harden, optimize, photos, printing
from .command import Subcommand
from .config_file import add_config_option
from .options import CommandFunction
from .output import print_error

# Only CUDA has an exception type for exhausted memory. MPS and the CPU raise `RuntimeError`.
OUT_OF_MEMORY_PATTERN = re.compile("out of memory|allocate memory|not enough memory|bad_alloc")
GC_ALLOCATION_THRESHOLD = 100_000


def _register_commands(group: typer.Typer, commands: dict[str, CommandFunction]) -> None:
    for name, function in commands.items():
        group.command(name, cls=Subcommand)(add_config_option(function))


calibrate_app = typer.Typer(
    no_args_is_help=True,
    help="Calibrate the printer, camera and sticker position.\n\n"
    "Example: physpatch calibrate chart --out chart.pdf",
)
_register_commands(
    calibrate_app,
    {
        "chart": printing.write_color_chart,
        "fit": printing.fit_printer_profile,
        "preview": printing.preview_print,
        "marker": printing.write_placement_marker,
    },
)

attack_app = typer.Typer(
    no_args_is_help=True,
    help="Run a digital attack on images or a dataset.\n\n"
    "Example: physpatch attack pgd images/ --out out/pgd",
)
_register_commands(
    attack_app,
    {
        "pgd": attack.run_pgd_attack,
        "diff-pgd": attack.run_diff_pgd_attack,
        "style": attack.run_style_attack,
        "mpa": attack.run_multi_norm_attack,
    },
)

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
_register_commands(
    app,
    {
        "demo": optimize.run_demo,
        "capture": photos.capture_photos,
        "optimize": optimize.optimize_patch,
        "print": printing.write_sticker_sheet,
        "evaluate": photos.evaluate_photos,
        "refine": optimize.refine_patch,
        "score": optimize.score_patch,
        "audit": audit.audit_objects,
        "harden": harden.harden_model,
        "augment": harden.augment_dataset,
        "compare": attack.compare_attacks,
    },
)
app.add_typer(calibrate_app, name="calibrate")
app.add_typer(attack_app, name="attack")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"physpatch {physpatch.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Test a vision model against a printable adversarial patch that resembles ordinary artwork.

    Example: physpatch demo
    """


class _StderrHandler(logging.Handler):
    """A handler that looks up `sys.stderr` for each record, because a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print_error(record.getMessage())


def _configure_garbage_collection() -> None:
    """Save the seconds that collections spend on the long-lived objects that torch allocates."""
    gc.set_threshold(GC_ALLOCATION_THRESHOLD)
    atexit.register(gc.freeze)


def _configure_logging() -> None:
    """Log physpatch's messages to stderr, and silence the dependencies that would obscure them."""
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")  # This is FFmpeg's AV_LOG_QUIET.
    for library in "DIFFUSERS", "TRANSFORMERS", "HF_HUB":
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    logger = logging.getLogger("physpatch")
    logger.setLevel(logging.INFO)
    logger.handlers = [_StderrHandler()]


def _exit_with_error(message: str) -> NoReturn:
    print_error(f"Error: {message}")
    sys.exit(1)


def main() -> None:
    """Run the command line. An expected error exits with 1 and prints no traceback."""
    _configure_garbage_collection()
    _configure_logging()
    try:
        with use_command_line_names():
            app(prog_name="physpatch")
    except UserError as error:
        _exit_with_error(str(error))
    except OSError as error:
        _exit_with_error(f"{error}.\nCheck the path, its permissions and the free disk space.")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise
        _exit_with_error(
            "Out of memory.\nClose other programs, or use a smaller --model or --prior. "
            "On a GPU, try --device cpu."
        )
