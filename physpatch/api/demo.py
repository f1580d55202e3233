"""`demo`: a complete run on two sample images from scikit-image."""

from pathlib import Path
from tempfile import TemporaryDirectory

from physpatch.api.optimize import optimize
from physpatch.config import DEFAULT_DEMO_DIRECTORY, DEFAULT_OPTIMIZATION
from physpatch.io.files import PathLike, find_unused_path
from physpatch.io.output_directory import is_resumable
from physpatch.io.samples import load_cat_image, load_espresso_image
from physpatch.schemas.runs import Run

MAX_SECONDS = 110  # Only a slow CPU reaches this time limit.


def demo(
    out: PathLike | None = None, *, seed: int = DEFAULT_OPTIMIZATION.seed, device: str | None = None
) -> Run:
    """Optimise a cat patch that makes the default model classify espresso as a Yorkshire terrier.

    If the call is interrupted, repeating it resumes from the last checkpoint.

    Args:
        out: The run's directory. The default is `physpatch-demo`, numbered if that is in use.

    Example:
        >>> physpatch.demo().report
    """
    output_directory = out or find_unused_path(Path(DEFAULT_DEMO_DIRECTORY), _is_used_directory)
    with TemporaryDirectory() as temporary_directory:
        # The photo is passed as a file, so that the report shows a descriptive name for it.
        photo_file = Path(temporary_directory, "coffee.png")
        load_espresso_image().save(photo_file)
        return optimize(
            photo_file,
            art=load_cat_image(),
            target="Yorkshire terrier",
            out=output_directory,
            max_seconds=MAX_SECONDS,
            seed=seed,
            device=device,
        )


def _is_used_directory(path: Path) -> bool:
    return path.exists() and not is_resumable(path)
