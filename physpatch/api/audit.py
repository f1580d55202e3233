"""`audit`: find the smallest successful patch for each of many objects."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from physpatch.config import (
    DEFAULT_AUDIT_SUCCESS,
    DEFAULT_MAX_SIZE,
    DEFAULT_MIN_SSIM,
    DEFAULT_OPTIMIZATION,
    DEFAULT_PAPER,
    DEFAULT_SIZE,
    OptimizationSettings,
    PaperSize,
)
from physpatch.imaging.artwork import Artwork
from physpatch.io.annotations import AnnotationIndex
from physpatch.io.artwork import read_artwork
from physpatch.io.files import PathLike
from physpatch.io.global_state import isolate_global_state
from physpatch.io.jobs import assign_process_device
from physpatch.io.output_directory import require_resumable
from physpatch.io.records import load_audit, load_profile
from physpatch.io.samples import load_cat_image
from physpatch.io.sources import ImageInput, resolve_source
from physpatch.models.loading import load_ensemble, pop_model_options
from physpatch.runs.audit.auditor import Auditor
from physpatch.runs.audit.baseline import validate_baseline
from physpatch.runs.audit.cases import create_audit_cases, list_object_directories
from physpatch.runs.audit.config import AuditConfig
from physpatch.runs.audit.gate import GateCriteria, validate_gate_criteria
from physpatch.runs.audit.runner import run_audit
from physpatch.schemas.audits import Audit
from physpatch.schemas.profiles import PrinterProfile
from physpatch.units import parse_size_mm


@isolate_global_state
def audit(
    objects: PathLike,
    *,
    out: PathLike,
    art: ImageInput | None = None,
    target: str | int | Sequence[str | int] = (),
    min_area: float | None = None,
    baseline: PathLike | Audit | None = None,
    not_weaker: bool = False,
    size: str | float = DEFAULT_SIZE,
    max_size: str | float = DEFAULT_MAX_SIZE,
    likeness: float = DEFAULT_MIN_SSIM,
    success: float = DEFAULT_AUDIT_SUCCESS,
    max_seconds: float | None = None,
    boxes: PathLike | None = None,
    profile: PathLike | PrinterProfile | None = None,
    paper: PaperSize = DEFAULT_PAPER,
    prior: PathLike = DEFAULT_OPTIMIZATION.prior,
    seed: int = DEFAULT_OPTIMIZATION.seed,
    **options: Any,
) -> Audit:
    """Find the smallest successful patch for each object, and write the audit to `out`.

    Repeating the call resumes it, and reuses the finished runs.

    Args:
        objects: A directory with one subdirectory of photos per object, named after its class.
        art: The artwork that the patches resemble. The default is a photo of a cat.
        target: One or more target classes, each audited separately. The default is untargeted.
        min_area: The gate fails if a patch with a smaller area succeeds on any object.
        baseline: An earlier audit to compare with.
        not_weaker: Whether the gate fails if any object has a smaller area or a lower clean
            accuracy than in `baseline`.
        success: The attack success rate, over all of an object's photos, that defines its area.
        max_seconds: A time limit for all optimisation, divided equally among the objects. If it
            shortens an attack, the gate does not pass.
        boxes, size, max_size, likeness, profile, paper, prior, seed, options: As for `optimize`.

    Example:
        >>> physpatch.audit("objects", out="audits/v1", min_area=0.05).gate
    """
    model_options = assign_process_device(pop_model_options(options))
    optimization = OptimizationSettings(
        success=success, max_seconds=max_seconds, seed=seed, prior=str(prior)
    )
    output_directory = require_resumable(Path(out))
    object_directories = list_object_directories(objects, output_directory)
    baseline_audit = load_audit(baseline) if baseline else None
    config = AuditConfig(
        artwork=_load_artwork(art),
        profile=None if profile is None else load_profile(profile),
        annotations=None if boxes is None else AnnotationIndex(boxes),
        optimization=optimization,
        range_overrides=options,
        size_mm=parse_size_mm(size),
        max_size_mm=parse_size_mm(max_size, "max_size"),
        min_ssim=likeness,
        paper=paper,
    )
    criteria = GateCriteria(min_area, not_weaker)
    validate_gate_criteria(criteria, config.max_area, has_baseline=baseline_audit is not None)
    if baseline_audit:
        validate_baseline(baseline_audit, config.measure, objects)

    model = load_ensemble(**model_options)
    targets = [target] if isinstance(target, str | int) else target or ()
    cases = create_audit_cases(object_directories, targets, model.classes)
    return run_audit(Auditor(output_directory, model, config, baseline_audit), cases, criteria)


def _load_artwork(art: ImageInput | None) -> Artwork:
    if art is None:
        return Artwork.from_image(load_cat_image())
    return read_artwork(resolve_source(art, "art"))
