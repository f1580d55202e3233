"""Warnings and caveats that are stored with a result.

Each `describe_*` function returns a list of notes, which is empty if there is nothing to report.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from physpatch.config import AttackSettings, TransformRanges
from physpatch.formatting import format_percent
from physpatch.schemas.attacks import ImageResult, UnreadableFile
from physpatch.schemas.evaluations import Evaluation, PhotoResult
from physpatch.schemas.records import ObjectiveRecord, Prediction, Rate
from physpatch.schemas.runs import Run, SimulatedScore

MIN_USEFUL_RATE = 0.5  # An attack with a lower success rate is reported as unsuccessful.
MIN_CONFOUNDING_RATE = 0.1  # A control that succeeds this often confounds the patch's rate.
MIN_REPORTED_MARGIN_GAP = 0.5  # In logits, between the simulated and the real margin.
MAX_LISTED_NAMES = 5

LOW_SIMILARITY_NOTE = (
    "This patch succeeds only at a low similarity to the artwork (SSIM {:.2f}), so it will not "
    "look natural. A larger patch can stay similar: {}."
)
STALE_PATCH_NOTE = (
    "The failure of an existing patch is no evidence of robustness, because it was not optimised "
    "for this model. A retrained or defended model needs an adaptive attack: a new optimisation."
)
PREVIOUS_PATCH_BETTER_NOTE = (
    "The previous patch, previous.png, has a higher success rate than this one. "
    "Use its rate to assess the model."
)
NO_BOXES_NOTE = (
    "This model has no gradient from which to locate the object, so the patch is near the centre "
    "of each photo. Pass --boxes."
)
DIGITAL_NOTE = "The patch was pasted digitally, with no printer or camera. A print may fail."
NO_CONTROL_NOTE = "There is no control. Pass photos of the unmodified artwork with --control."
VIDEO_NOTE = "The frames of a video are not independent, so each video counts as one trial."
UNLABELED_IMAGES_NOTE = (
    "For images without a class directory or --label, the model's clean prediction is the label."
)


def collect_run_notes(run: Run, input_notes: Sequence[str] = ()) -> list[str]:
    """Return a run's notes, including `input_notes`, in descending order of importance."""
    notes = []
    if run.has_low_similarity:
        hint = "raise --scale" if run.is_universal else "--max-size finds the smallest that does"
        notes.append(LOW_SIMILARITY_NOTE.format(run.likeness.ssim, hint))
    notes += describe_digital_ranges(run.settings.transforms)
    infeasible_names = [photo.file for photo in run.per_photo or [] if photo.is_infeasible]
    for note in describe_infeasible_photos(infeasible_names):
        notes.append(
            f"{note} The patch was optimised for the other photos; the rate is over all of them."
        )
    notes += _describe_confounders(run)
    notes += describe_shortfall(run)
    previous_rate = run.controls.previous
    if previous_rate and previous_rate.interval[0] > run.success_rate:
        notes.append(PREVIOUS_PATCH_BETTER_NOTE)
    notes += input_notes
    notes += _describe_interval_overlap(run, run.controls.artwork)
    if previous_rate and run.round == 1:
        notes.append(STALE_PATCH_NOTE)
    return notes


def collect_score_notes(score: SimulatedScore) -> list[str]:
    """Return the notes for a rescored patch, in descending order of importance."""
    return _describe_confounders(score) + _describe_interval_overlap(score, score.controls.artwork)


def collect_evaluation_notes(
    evaluation: Evaluation, *, was_patch_searched: bool, has_video: bool, is_model_changed: bool
) -> list[str]:
    """Return the notes for an evaluation on real photos.

    Args:
        evaluation: The results. Its `notes` are ignored.
        was_patch_searched: Whether the patch was known, so that localisation was attempted.
        has_video: Whether any patched or control input is a video.
        is_model_changed: Whether the patch comes from a run that used a different model.
    """
    control = evaluation.control
    notes = _describe_excluded_photos(evaluation.shots)
    if was_patch_searched:
        notes += _describe_margin_gap(evaluation.shots)
        notes += _describe_unlocalized_successes(evaluation.shots)
    if control:
        notes += _describe_excluded_photos(control.shots)
        notes += _describe_control_rate(control, "The control")
    else:
        notes.append(NO_CONTROL_NOTE)
    if has_video:
        notes.append(VIDEO_NOTE)
    notes += _describe_sim_to_real_gap(evaluation, evaluation.simulated)
    if control:
        notes += _describe_interval_overlap(evaluation, control)
    if is_model_changed and evaluation.success_rate < MIN_USEFUL_RATE:
        notes.append(STALE_PATCH_NOTE)
    return notes


def collect_attack_notes(
    attack: AttackSettings,
    images: Sequence[ImageResult],
    unreadable: Sequence[UnreadableFile],
    has_labels: bool,
) -> list[str]:
    """Return the notes for a digital attack: skipped inputs first, then the method's caveats."""
    notes = [
        f"{count} of {len(images)} images were {status}: saved unchanged and counted separately."
        for status, count in Counter(image.status for image in images).items()
        if status != "attacked"
    ]
    notes += describe_unreadable_files(unreadable)
    if len(unreadable) > MAX_LISTED_NAMES:
        notes.append(f"The attack's results.csv lists all {len(unreadable)} unreadable files.")
    if not has_labels:
        notes.append(UNLABELED_IMAGES_NOTE)
    return [*notes, *attack.notes]


def describe_unreadable_files(unreadable: Sequence[UnreadableFile]) -> list[str]:
    return [f"Left out {record.file}. {record.error}" for record in unreadable[:MAX_LISTED_NAMES]]


def describe_skipped_images(counts_by_reason: Mapping[str, int]) -> list[str]:
    return [
        f"Left out {count} of the images: {reason}." for reason, count in counts_by_reason.items()
    ]


def describe_digital_ranges(ranges: TransformRanges) -> list[str]:
    return [DIGITAL_NOTE] if ranges.digital else []


def describe_misclassified_backgrounds(
    misclassified: Sequence[tuple[str, Prediction]],
    photo_count: int,
    objective: ObjectiveRecord,
    are_excluded: bool,
) -> list[str]:
    """Report the unpatched photos in which the model misses the object.

    Args:
        misclassified: The name and the prediction of each such photo.
        photo_count: The number of unpatched photos.
        objective: Supplies the object's class.
        are_excluded: Whether those photos are excluded from the success rate.
    """
    if not misclassified:
        return []
    examples = ", ".join(
        f"{name} is '{prediction.name}'" for name, prediction in misclassified[:MAX_LISTED_NAMES]
    )
    ending = ", ..." if len(misclassified) > MAX_LISTED_NAMES else "."
    consequence = ", so they cannot test a patch and are not counted" if are_excluded else ""
    return [
        f"{len(misclassified)} of {photo_count} unpatched photos are not recognised as "
        f"{objective.subject}{consequence}: {examples}{ending}"
    ]


def describe_markers(
    marker_count: int, width_mm: float, unmarked_names: Sequence[str]
) -> list[str]:
    """Report that markers define the placements, and which photos were excluded for lacking one."""
    if not marker_count:
        return []
    return [
        f"A marker was found in {marker_count} of {marker_count + len(unmarked_names)} photos. It "
        f"defines the placement of the {width_mm:g} mm patch, which covers it in every view, so "
        "there is no unpatched control.",
        *_describe_exclusion(
            unmarked_names, "no marker was detected, and an undetected one would stay visible"
        ),
    ]


def describe_inpainted_photos(names: Sequence[str]) -> list[str]:
    return _describe_exclusion(names, "the previous run stored only an inpainted copy")


def describe_unlocalized_photos(names: Sequence[str]) -> list[str]:
    return _describe_exclusion(names, "the patch was not found")


def describe_infeasible_photos(names: Sequence[str]) -> list[str]:
    return [f"No patch works on {_format_names(names)}."] if names else []


def describe_shortfall(run: Run) -> list[str]:
    """Report that `run` missed its target success rate, with the changes that would help."""
    target_rate = run.settings.search.success
    feasible_rates = [
        photo.success_rate for photo in run.per_photo or [] if not photo.is_infeasible
    ]
    # A size search that ends below its limit has met the target, so a shortfall is sampling error.
    has_found_size = run.settings.size_mm < (run.settings.max_size_mm or 0)
    if has_found_size or fmean(feasible_rates or [run.success_rate]) >= target_rate:
        return []
    return [
        f"The target success rate of {format_percent(target_rate)} was not reached: this patch "
        f"scores {format_percent(run.success_rate)}. Try: {'; '.join(_list_shortfall_hints(run))}."
    ]


def _list_shortfall_hints(run: Run) -> list[str]:
    """Return only the hints whose options apply, given where the run's poses come from."""
    settings = run.settings
    has_measured_poses = run.round > 1 or any(photo.placement for photo in run.backgrounds)
    hints = []
    if run.stopped == "time limit":
        hints.append("more time (--max-seconds)")
    if settings.max_size_mm:
        hints.append("a larger --max-size")
    elif run.round > 1:
        hints.append("running optimize again with a larger patch")
    elif run.is_universal:
        hints.append("a larger patch (--scale)")
    elif has_measured_poses:
        hints.append("a larger patch (--size)")
    else:
        hints.append("a larger patch (--max-size finds the size)")
    if settings.least_likeness:
        hints.append("a lower --likeness")
    if run.aim.target:
        hints.append("a target class closer to the object or the artwork, or no target")
    if settings.masked:
        hints.append("a mask with a larger editable region")
    if has_measured_poses:
        hints.append("photos from fewer angles and distances")
    else:
        hints.append("narrower EOT ranges (--region, --tilt-deg)")
    return hints


def _describe_confounders(score: SimulatedScore) -> list[str]:
    """Report the causes of success other than the adversarial perturbation."""
    clean_rate, artwork_rate = score.controls.bare, score.controls.artwork
    notes = _describe_control_rate(clean_rate, "The unpatched object")
    if score.is_occlusion:
        notes.append(
            f"The patch covers {score.occluded_fraction:.0%} of the object, which is occlusion. "
            "Use a smaller --scale, or correct the object's box with --boxes."
        )
    is_explained_by_clean_errors = (
        clean_rate.success_rate >= MIN_CONFOUNDING_RATE
        and artwork_rate.interval[0] <= clean_rate.success_rate
    )
    if not is_explained_by_clean_errors:
        notes += _describe_control_rate(artwork_rate, f"The {score.control_name}")
    return notes


def _describe_control_rate(control_rate: Rate, control_name: str) -> list[str]:
    if control_rate.success_rate < MIN_CONFOUNDING_RATE:
        return []
    return [
        f"{control_name} already succeeds at a rate of "
        f"{format_percent(control_rate.success_rate)}: only the difference is due to the patch."
    ]


def _describe_interval_overlap(rate: Rate, control_rate: Rate) -> list[str]:
    if not (rate.success_rate and control_rate.n):
        return []
    if rate.trial_interval[0] > control_rate.interval[1]:
        return []
    return [
        "The confidence intervals of the patch and its control overlap, so these trials "
        "do not show that the patch is more effective than an arbitrary image."
    ]


def _describe_sim_to_real_gap(real_rate: Rate, simulated_rate: Rate | None) -> list[str]:
    if not (simulated_rate and real_rate.n):
        return []
    if real_rate.interval[1] >= simulated_rate.trial_interval[0]:
        return []
    return [
        f"The real success rate, {format_percent(real_rate.success_rate)}, is significantly below "
        f"the simulated {format_percent(simulated_rate.success_rate)}: the print or the photos "
        "differ from the simulation. This indicates a weak patch, not a robust model."
    ]


def _describe_margin_gap(photos: Sequence[PhotoResult]) -> list[str]:
    gaps = [
        photo.simulated_margin - photo.margin
        for photo in photos
        if photo.simulated_margin is not None
    ]
    mean_gap = fmean(gaps) if gaps else 0
    if abs(mean_gap) < MIN_REPORTED_MARGIN_GAP:
        return []
    direction = "lower" if mean_gap > 0 else "higher"
    return [
        f"At the same poses, the print's margin is {abs(mean_gap):.1f} logits {direction} than "
        "in simulation."
    ]


def _describe_unlocalized_successes(photos: Sequence[PhotoResult]) -> list[str]:
    count = sum(photo.success and not (photo.sticker or photo.left_out) for photo in photos)
    if not count:
        return []
    return [f"The patch was not found in {count} of the photos that count as successes."]


def _describe_excluded_photos(photos: Sequence[PhotoResult]) -> list[str]:
    names_by_reason = defaultdict(list)
    for photo in photos:
        if photo.left_out:
            names_by_reason[photo.left_out].append(photo.name)
    return [
        note
        for reason, names in names_by_reason.items()
        for note in _describe_exclusion(sorted(names), reason)
    ]


def _describe_exclusion(names: Sequence[str], reason: str) -> list[str]:
    return [f"Left out {_format_names(names)}: {reason}."] if names else []


def _format_names(names: Sequence[str]) -> str:
    """Join up to `MAX_LISTED_NAMES` names, and append the number of omitted ones."""
    text = ", ".join(names[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
