"""Writing the files of a run directory, and of a score directory."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from physpatch.eot.backgrounds import Background
from physpatch.imaging.artwork import Artwork
from physpatch.imaging.conversion import encode_image, to_image
from physpatch.io.files import write_atomically
from physpatch.io.images import read_image
from physpatch.io.output_directory import reserve_directory
from physpatch.patch.examples import Example
from physpatch.printing.sheet import render_sticker_pdf
from physpatch.reporting.images import ExampleView, draw_detections, draw_object_box
from physpatch.reporting.pages import render_page
from physpatch.reporting.plots import plot_history, plot_sweeps
from physpatch.reporting.tables import build_class_rows, to_csv
from physpatch.runs.inputs import RunInputs
from physpatch.schemas import runs
from physpatch.schemas.records import ModelIdentity
from physpatch.schemas.runs import Run, ScoreResult

BACKGROUND_JPEG_QUALITY = 95
SCORE_FILENAME = "results.json"


def save_images(inputs: RunInputs, patch: Artwork, directory: Path) -> None:
    """Write the patch and the inputs that `refine` needs, replacing an interrupted run's files."""
    contents = {
        runs.PATCH_FILENAME: _encode_artwork(patch),
        runs.ARTWORK_FILENAME: _encode_artwork(inputs.artwork),
    }
    if inputs.settings.masked:
        contents[runs.MASK_FILENAME] = encode_image(to_image(inputs.artwork.mask))
    if inputs.previous_patch:
        contents[runs.PREVIOUS_PATCH_FILENAME] = _encode_artwork(inputs.previous_patch)
    if inputs.profile:
        contents[runs.PROFILE_FILENAME] = inputs.profile.to_json().encode()
    for index, background in enumerate(inputs.backgrounds):
        jpeg = encode_image(background.photo, "JPEG", quality=BACKGROUND_JPEG_QUALITY)
        contents[runs.get_background_filename(index)] = jpeg
    for filename, content in contents.items():
        write_atomically(directory / filename, content, replace=True)


def save_results(
    run: Run,
    models: Sequence[ModelIdentity],
    examples: Sequence[Example],
    backgrounds: Sequence[Background] = (),
) -> None:
    """Write the run's PDF, report and `run.json`. `save_images` must have been called.

    Args:
        backgrounds: The photos of `run.per_photo`.
    """
    patch = read_image(run.patch)
    pdf = render_sticker_pdf(
        [("patch", patch)], run.settings.size_mm, run.settings.paper, title=run.title
    )
    write_atomically(run.pdf, pdf, replace=True)

    previous_patch_file = run.folder / runs.PREVIOUS_PATCH_FILENAME
    report = render_page(
        "run.html",
        run=run,
        models=models,
        patch=patch,
        artwork=read_image(run.artwork),
        previous_patch=read_image(previous_patch_file) if run.previous_likeness else None,
        examples=list(map(_to_example_view, examples)),
        thumbnails=_draw_object_boxes(backgrounds),
        sweep_plots=plot_sweeps(run),
        history_plots=plot_history(run),
    )
    write_atomically(run.report, report, replace=True)
    # `run.json` is written last, so that its presence implies a complete run.
    write_atomically(run.folder / runs.RUN_FILENAME, run.to_json())


def save_score(
    result: ScoreResult,
    directory: Path,
    models: Sequence[ModelIdentity],
    examples: Sequence[Example],
    backgrounds: Sequence[Background] = (),
) -> None:
    """Write the report and the JSON of `score` to an empty `directory`."""
    report = render_page(
        "score.html",
        result=result,
        models=models,
        examples=list(map(_to_example_view, examples)),
        thumbnails=_draw_object_boxes(backgrounds),
        box_sources=[background.box_source for background in backgrounds],
    )
    with reserve_directory(directory):
        write_atomically(directory / runs.REPORT_FILENAME, report)
        if result.per_class:
            write_atomically(directory / "results.csv", to_csv(build_class_rows(result.per_class)))
        write_atomically(directory / SCORE_FILENAME, result.to_json())


def _encode_artwork(artwork: Artwork) -> bytes:
    return encode_image(to_image(artwork.to_rgba()))


def _draw_object_boxes(backgrounds: Sequence[Background]) -> list[Image.Image]:
    """Return a thumbnail with the object's box for each scored photo."""
    return [draw_object_box(background.photo, background.box) for background in backgrounds]


def _to_example_view(example: Example) -> ExampleView:
    return ExampleView(
        image=draw_detections(example.image, example.detections, example.label),
        predictions=example.predictions,
        success=example.is_adversarial,
        is_wrong=example.is_misclassified,
        clean=_to_example_view(example.clean) if example.clean else None,
    )
