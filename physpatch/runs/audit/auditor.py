"""The steps of auditing one case: classify its clean photos, attack it, and collect its result."""

import logging
import time
from dataclasses import replace
from pathlib import Path

import torch

from physpatch.config import Region
from physpatch.eot.backgrounds import Background, compute_stored_short_side
from physpatch.errors import UserError, format_option, use_command_line_names
from physpatch.evaluation.markers import ObjectPhotos
from physpatch.io.discovery import find_media
from physpatch.io.files import compute_file_digest, write_atomically
from physpatch.io.fingerprints import compute_checksum
from physpatch.io.output_directory import PROGRESS_DIRECTORY
from physpatch.io.records import load_run
from physpatch.models.ensemble import Ensemble
from physpatch.patch.base import Steps
from physpatch.patch.methods import PatchMethod
from physpatch.runs.audit.baseline import (
    compare_with_baseline,
    find_baseline_object,
    is_same_box,
    pair_photos,
)
from physpatch.runs.audit.cases import AuditCase
from physpatch.runs.audit.config import AUDIT_POLICY, AuditConfig
from physpatch.runs.audit.results import add_run_results
from physpatch.runs.clean_predictions import describe_unrecognized_object, list_misclassified_photos
from physpatch.runs.create import execute_run, open_run_directory, prepare_run
from physpatch.runs.inputs import RunInputs, build_first_round_inputs
from physpatch.runs.score import score_run
from physpatch.schemas.audits import Audit, AuditPhoto, ObjectResult
from physpatch.schemas.records import Rate
from physpatch.schemas.runs import RUN_FILENAME

log = logging.getLogger(__name__)

MIN_CLEAN_ACCURACY = 0.5  # Below this, a wrong class name is more likely than a weak model.
BASELINE_PATCH_VIEW_COUNT = 64
# One case takes about as long as `FORWARD_PASSES_PER_CASE` single-image forward passes, plus
# `OVERHEAD_PER_CASE_S` for rendering and the prior, which does not depend on the model.
FORWARD_PASSES_PER_CASE = 2100
OVERHEAD_PER_CASE_S = 20
TIMING_BATCH_SIZE = 2


class Auditor:
    """Audits cases with one model and one set of auxiliary networks.

    Args:
        directory: The audit's output directory.
        baseline: The audit to compare with, if any.
    """

    def __init__(
        self, directory: Path, model: Ensemble, config: AuditConfig, baseline: Audit | None
    ) -> None:
        self.directory = directory
        self.model = model
        self.config = config
        self.baseline = baseline
        self._method: PatchMethod | None = None

    def load_method(self) -> PatchMethod:
        """Return the patch method, loading its prior on the first call."""
        if self._method is None:
            self._method = PatchMethod.from_settings(self.config.optimization, self.model.device)
        return self._method

    def inspect_case(self, case: AuditCase) -> ObjectResult:
        """Return a result with the clean accuracy, and either a `run` path or a `problem`."""
        result = ObjectResult(name=case.name, target=case.target)
        try:
            # An error is stored in `problem`, and stored text uses the command line's spelling.
            with use_command_line_names():
                inputs = self._read_inputs(case, case.run_path)
                clean_predictions = inputs.predict_clean_photos(self.model)
        except UserError as error:
            return _add_problem(result, str(error).replace(str(case.directory), case.name))

        backgrounds = clean_predictions.backgrounds
        label = clean_predictions.objective_record.label
        photos = [
            AuditPhoto(
                file=background.name,
                thumbnail_hash=background.thumbnail_hash,
                is_correct=bool(background.is_correct),
            )
            for background in backgrounds
        ]
        accuracy = Rate.from_outcomes([photo.is_correct for photo in photos])
        result = result.model_copy(
            update={"label": label, "clean_accuracy": accuracy, "photos": photos}
        )
        if accuracy.success_rate < MIN_CLEAN_ACCURACY:
            misclassified = list_misclassified_photos(backgrounds, clean_predictions.predictions)
            message = describe_unrecognized_object(
                clean_predictions.objective_record, misclassified, len(photos)
            )
            return _add_problem(result, message)
        return result.model_copy(update={"run": self._select_run_path(case, result)})

    def has_finished_run(self, result: ObjectResult) -> bool:
        return (self.directory / str(result.run) / RUN_FILENAME).exists()

    def require_unchanged_photos(self, case: AuditCase) -> None:
        """Raise `UserError` if the case's photos or boxes changed after its run was started."""
        checksum_file = self._get_checksum_file(case)
        if checksum_file.exists() and checksum_file.read_text() != self._compute_checksum(case):
            raise UserError(
                f"The photos or boxes of {case.name} have changed since this audit was started.\n"
                f"Choose a new directory for {format_option('out')}."
            )

    def estimate_seconds_per_case(self) -> float:
        """Return a rough duration for one case, extrapolated from one timed forward pass."""
        width, height = self.model.preprocessing.size
        images = torch.full((TIMING_BATCH_SIZE, 3, height, width), 0.5)
        self.model.predict(images)  # The first call includes one-off initialisation.
        start_time = time.perf_counter()
        self.model.predict(images)
        seconds_per_image = (time.perf_counter() - start_time) / TIMING_BATCH_SIZE
        return OVERHEAD_PER_CASE_S + FORWARD_PASSES_PER_CASE * seconds_per_image

    def attack_case(
        self, case: AuditCase, result: ObjectResult, max_seconds: float | None, *, is_grouped: bool
    ) -> Steps[None]:
        """Create or resume the run of `case`, whose `inspect_case` result is `result`.

        Args:
            is_grouped: Whether other cases are optimised together with this one.
        """
        log.info("Auditing %s.", case.name)
        write_atomically(self._get_checksum_file(case), self._compute_checksum(case), replace=True)
        run_path = str(result.run)
        inputs = self._read_inputs(case, run_path)
        boxes = self._get_baseline_boxes(result)
        backgrounds = [_apply_baseline_box(background, boxes) for background in inputs.backgrounds]
        inputs = replace(inputs, backgrounds=backgrounds)
        output_directory = open_run_directory(inputs, self.model, self.directory / run_path)
        prepared = prepare_run(inputs, self.model, self.load_method().with_time_limit(max_seconds))
        self.model = prepared.model  # Later cases reuse the result of the gradient check.
        yield from execute_run(prepared, output_directory, case.name if is_grouped else None)

    def complete_result(self, result: ObjectResult) -> ObjectResult:
        """Return `result` with its run's results and its comparison with the baseline."""
        if result.run:
            result = add_run_results(result, load_run(self.directory / result.run))
        if self.baseline is None:
            return result
        baseline_object = find_baseline_object(result, self.baseline)
        if baseline_object is None:
            return result
        patch_rate = None
        if baseline_object.run and result.run:
            patch_rate = self._score_baseline_patch(self.baseline.folder / baseline_object.run)
        success_rate = self.config.optimization.success
        comparison = compare_with_baseline(result, baseline_object, success_rate, patch_rate)
        return result.model_copy(update={"baseline": comparison})

    def _read_inputs(self, case: AuditCase, run_path: str) -> RunInputs:
        model, config = self.model, self.config
        label = case.find_label(model.classes)
        files = find_media(case.directory, recursive=True)
        short_side_px = compute_stored_short_side(model.preprocessings)
        return build_first_round_inputs(
            ObjectPhotos.from_sources(files, short_side_px, config.annotations),
            config.artwork,
            config.profile,
            config.build_run_settings(model, self.directory / run_path),
            range_overrides=config.range_overrides,
            label=label,
            target=case.target.index if case.target else None,
            preprocessing=model.preprocessing,
            policy=AUDIT_POLICY,
        )

    def _get_baseline_boxes(self, result: ObjectResult) -> dict[str, Region]:
        """Return the baseline's boxes by thumbnail hash. Equal boxes give equal EOT views."""
        if self.baseline is None or self.config.annotations:
            return {}
        baseline_object = find_baseline_object(result, self.baseline)
        if baseline_object is None:
            return {}
        return {
            photo.thumbnail_hash: baseline_photo.box
            for photo, baseline_photo in pair_photos(result, baseline_object)
            if baseline_photo.box
        }

    def _select_run_path(self, case: AuditCase, result: ObjectResult) -> str:
        """Return `case.run_path`, unless the run there used boxes that are not the baseline's."""
        boxes = self._get_baseline_boxes(result)
        run_directory = self.directory / case.run_path
        if not (boxes and (run_directory / RUN_FILENAME).exists()):
            return case.run_path
        if all(
            is_same_box(record.box, boxes.get(str(record.thumbnail_hash)))
            for record in load_run(run_directory).backgrounds
        ):
            return case.run_path
        return f"{case.run_path}-paired-{compute_checksum(sorted(boxes.items())):08x}"

    def _score_baseline_patch(self, run_directory: Path) -> Rate | None:
        """Return None if the baseline's run is absent, or the model cannot use its photos."""
        try:
            result, _ = score_run(
                load_run(run_directory),
                self.model,
                is_original_model=False,
                directory=run_directory,
                view_count=BASELINE_PATCH_VIEW_COUNT,
            )
        except UserError:
            return None
        return result.rate

    def _get_checksum_file(self, case: AuditCase) -> Path:
        return self.directory / PROGRESS_DIRECTORY / f"photos-{compute_checksum(case.run_path)}.txt"

    def _compute_checksum(self, case: AuditCase) -> str:
        """Return the checksum of the case's photo files and their annotations."""
        files = find_media(case.directory, recursive=True)
        annotations = self.config.annotations
        boxes = map(annotations.find_annotations, files) if annotations else ()
        return str(compute_checksum(*map(compute_file_digest, files), *boxes))


def _add_problem(result: ObjectResult, message: str) -> ObjectResult:
    return result.model_copy(update={"problem": " ".join(message.splitlines())})


def _apply_baseline_box(background: Background, boxes: dict[str, Region]) -> Background:
    box = boxes.get(background.thumbnail_hash)
    return replace(background, box=box, box_source="baseline") if box else background
