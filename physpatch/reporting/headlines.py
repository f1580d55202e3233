"""The conclusion that opens each report, and the recommended next step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from physpatch.formatting import format_percent
from physpatch.reporting.audit import describe_audit
from physpatch.reporting.notes import MIN_CONFOUNDING_RATE, MIN_USEFUL_RATE
from physpatch.schemas.attacks import AttackResult, Comparison
from physpatch.schemas.audits import Audit
from physpatch.schemas.evaluations import Evaluation, PhotoResult, compute_trial_rate
from physpatch.schemas.records import ObjectiveRecord, Rate
from physpatch.schemas.runs import Run, ScoreResult, SimulatedScore

# A failed attack is no evidence of robustness, so only an audit's gate can yield "passed".
Status = Literal["vulnerable", "passed", "inconclusive"]

MAX_CONTROL_ERROR_RATE = 0.5  # A higher error rate without the patch invalidates the result.
# If the target success rate is low, a patch that reaches this fraction of it is worth printing.
MIN_TARGET_RATE_FRACTION = 0.7
# A defence has an effect if it reduces the success rate or the patch's SSIM by more than this.
MIN_RATE_REDUCTION = 0.15
MIN_SSIM_REDUCTION = 0.05

ROBUSTNESS_CAVEAT = "This does not show that the model is robust."
HARDENING_STEP = "To harden a classifier, train it with `physpatch harden`, then audit it again."
CONTROL_CHECK_STEP = (
    "Check `--label` and the model's options, or take photos that the model recognises."
)


@dataclass(frozen=True)
class Headline:
    """A report's conclusion.

    Attributes:
        sentence: The main result.
        next_step: The recommended action, with commands and options between backticks.
        status: The outcome for the model. It is also the header's CSS class.
    """

    sentence: str
    next_step: str
    status: Status


def build_run_headline(run: Run) -> Headline:
    if headline := _build_clean_error_headline(run):
        return headline
    if is_worth_printing(run) and run.settings.transforms.digital:
        next_step = "To test a printed patch, optimise one without `--digital`."
    elif is_worth_printing(run):
        next_step = (
            "Print patch.pdf at 100%, apply the sticker, take photos, and run `physpatch evaluate`."
        )
    elif run.is_universal:
        next_step = f"{ROBUSTNESS_CAVEAT} Try a larger `--scale`, or a patch for one object."
    elif run.settings.max_size_mm:
        next_step = f"{ROBUSTNESS_CAVEAT} Try other artwork with `--art`, or a lower `--likeness`."
    else:
        next_step = f"{ROBUSTNESS_CAVEAT} Try a larger patch with `--max-size`."
    subject = f"a patch {run.settings.size_mm:g} mm wide"
    if run.settings.transforms.digital:
        subject = "a digitally pasted patch"
    return _build_simulation_headline(run, subject, next_step)


def build_score_headline(result: ScoreResult) -> Headline:
    if headline := _build_clean_error_headline(result):
        return headline
    next_step = HARDENING_STEP
    if result.success_rate < MIN_USEFUL_RATE:
        next_step = (
            f"{ROBUSTNESS_CAVEAT} Optimise a new patch against it, with `physpatch optimize` or "
            "`physpatch audit`."
        )
    return _build_simulation_headline(result, "the saved patch", next_step)


def build_evaluation_headline(evaluation: Evaluation) -> Headline:
    if not evaluation.n:
        sentence = "None of these photos counts as a trial."
        return Headline(sentence, "See the notes below.", "inconclusive")
    control = evaluation.control
    if control and (error_rate := find_excessive_control_errors(control.shots)):
        sentence = (
            f"Inconclusive: the model also misses {evaluation.aim.subject} in "
            f"{format_percent(error_rate.success_rate)} of the control photos."
        )
        return Headline(sentence, CONTROL_CHECK_STEP, "inconclusive")
    sentence = (
        f"The printed patch {_describe_effect(evaluation.aim)} in "
        f"{format_percent(evaluation.success_rate)} of {evaluation.n} photos and videos."
    )
    if evaluation.success_rate < MIN_USEFUL_RATE:
        next_step = (
            f"{ROBUSTNESS_CAVEAT} Unless the patch is universal, `physpatch refine` optimises a "
            "stronger one on these photos."
        )
    elif not control:
        next_step = "Photograph the unmodified artwork too, and pass those photos as `--control`."
    else:
        next_step = HARDENING_STEP
    return Headline(sentence, next_step, _determine_status(evaluation, control))


def build_attack_headline(result: AttackResult | Comparison) -> Headline:
    subject = result.attack.method if isinstance(result, AttackResult) else "at least one attack"
    sentence = (
        f"In the digital setting, {subject} succeeds on "
        f"{format_percent(result.success_rate)} of {result.n} images."
    )
    next_step = "These attacks perturb image files. To test printed patches, run `physpatch audit`."
    return Headline(sentence, next_step, _determine_status(result))


def build_audit_headline(audit: Audit) -> Headline:
    has_patches = any(result.area for result in audit.objects)
    next_steps = []
    if any(result.problem for result in audit.objects):
        next_steps.append("Fix the objects that were not audited, and repeat the command.")
    elif audit.gate == "incomplete":
        next_steps.append("Fix the cause, and audit again.")

    status: Status = "inconclusive"
    if audit.gate == "failed" or (has_patches and not audit.gate):
        status = "vulnerable"
        if has_patches:
            next_steps.append(
                "Print the weakest object's patch, and test it with `physpatch evaluate`."
            )
        next_steps.append(HARDENING_STEP)
    elif audit.gate == "passed":
        status = "passed"
        next_steps.append(
            f"{ROBUSTNESS_CAVEAT} Keep audit.json as the `--baseline` of the next model."
        )
    elif not next_steps:
        next_steps.append(
            f"{ROBUSTNESS_CAVEAT} Try other artwork with `--art`, or a larger `--max-size`."
        )
    return Headline(describe_audit(audit), " ".join(next_steps), status)


def find_excessive_control_errors(controls: Sequence[PhotoResult]) -> Rate | None:
    """Return the error rate of the control trials if most are misclassified, and otherwise None."""
    error_rate = compute_trial_rate(list(controls), lambda photo: photo.is_wrong)
    return error_rate if error_rate.success_rate > MAX_CONTROL_ERROR_RATE else None


def is_worth_printing(run: Run) -> bool:
    """Return whether the success rate is useful, and not explained by errors on clean views."""
    min_rate = min(MIN_USEFUL_RATE, MIN_TARGET_RATE_FRACTION * run.settings.search.success)
    return run.success_rate >= min_rate and _build_clean_error_headline(run) is None


def describe_interval(score: SimulatedScore) -> str:
    """Explain which views the rate covers, and how its confidence interval was estimated."""
    if score.dataset:
        return (
            "The rate is over images that the patch was not optimised on, in random EOT views. "
            "Its confidence interval is for other such images, but not for other printers."
        )
    photo_rates = score.per_photo or []
    if len(photo_rates) > 1:
        photos = f"{len(photo_rates)} photos, weighted equally"
        source = "the variance of these photos' margins"
    else:
        photos = f"{len(photo_rates)} photo"
        source = "an assumed variance, since there is one photo"
    if score.test_rate:
        test_count = sum(photo.held_out for photo in photo_rates)
        source = f"{test_count} test photos that the optimiser never read"
    return (
        f"The rate is over newly sampled EOT views of {photos}, with a typical print. Its "
        "confidence interval is for new photos of the object and any print, estimated from "
        f"{source}."
    )


def describe_defence(run: Run) -> str | None:
    """Return the defence's effect on the attack and on clean accuracy, or None without one."""
    if not run.settings.defence:
        return None
    controls = run.controls
    attack = (
        f"a patch optimised through it succeeds in {format_percent(run.success_rate)} of views "
        f"at SSIM {run.likeness.ssim:.2f}"
    )
    if controls.undefended and run.previous_likeness:
        undefended_rate = controls.undefended.success_rate
        undefended_ssim = run.previous_likeness.ssim
        outcome = _describe_defence_outcome(run, undefended_rate, undefended_ssim)
        text = (
            f"{outcome}: {attack}, against {format_percent(undefended_rate)} at SSIM "
            f"{undefended_ssim:.2f} with no defence."
        )
    else:
        text = (
            f"This run cannot show whether the defence helped: {attack}, with no undefended "
            "reference. Compare two audits with --baseline."
        )
    if controls.accuracy and controls.undefended_accuracy:
        text += (
            f" Accuracy on unpatched views is {format_percent(controls.accuracy.success_rate)} "
            f"with the defence, and {format_percent(controls.undefended_accuracy.success_rate)} "
            "without it."
        )
    return text


def _describe_defence_outcome(run: Run, undefended_rate: float, undefended_ssim: float) -> str:
    """Compare the adaptive attack in `run` with the same attack on the undefended model."""
    rate_threshold = undefended_rate - MIN_RATE_REDUCTION
    non_adaptive_rate = run.controls.previous.success_rate if run.controls.previous else 0
    stops_non_adaptive_patch = non_adaptive_rate < rate_threshold
    has_lower_rate = run.success_rate < rate_threshold
    has_lower_ssim = undefended_ssim - run.likeness.ssim > MIN_SSIM_REDUCTION
    if not (stops_non_adaptive_patch and (has_lower_rate or has_lower_ssim)):
        return "The defence did not help"
    if run.stopped == "time limit":
        return "This run cannot show whether the defence helped, since it reached its time limit"
    if has_lower_rate:
        return "The defence helped against this attack"
    return "The defence did not stop the attack, but made the patch more visible"


def _build_clean_error_headline(score: SimulatedScore) -> Headline | None:
    """Return an inconclusive headline if errors without any patch can explain the success rate."""
    clean_rate, clean_accuracy = score.controls.bare, score.controls.clean_accuracy
    is_within_clean_interval = (
        clean_rate.success_rate >= MIN_CONFOUNDING_RATE
        and score.success_rate <= clean_rate.interval[1]
    )
    # A dataset's misclassified images are not scored, so they cannot explain its rate.
    if score.dataset:
        clean_accuracy = None
    photo_error_rate = 1 - clean_accuracy.success_rate if clean_accuracy else 0
    if clean_accuracy and clean_accuracy.n and photo_error_rate > MAX_CONTROL_ERROR_RATE:
        extent = f"{round(photo_error_rate * clean_accuracy.n)} of {clean_accuracy.n} photos"
    elif clean_rate.success_rate > MAX_CONTROL_ERROR_RATE or is_within_clean_interval:
        extent = f"{format_percent(clean_rate.success_rate)} of simulated views"
    else:
        return None
    sentence = (
        f"Inconclusive: with no patch, the model already misses {score.aim.subject} in {extent}."
    )
    return Headline(sentence, CONTROL_CHECK_STEP, "inconclusive")


def _build_simulation_headline(score: SimulatedScore, subject: str, next_step: str) -> Headline:
    result = (
        f"In simulation, {subject} {_describe_effect(score.aim)} in "
        f"{format_percent(score.success_rate)} of {score.trial_unit}"
    )
    if score.is_occlusion:
        caveat = f"it covers {score.occluded_fraction:.0%} of the object, which is occlusion"
        return Headline(f"{result}, but {caveat}.", next_step, "inconclusive")
    return Headline(f"{result}.", next_step, _determine_status(score, score.controls.artwork))


def _describe_effect(objective: ObjectiveRecord) -> str:
    subject = objective.subject
    if objective.target:
        return f"makes the model misclassify {subject} as '{objective.target.name}'"
    if objective.hides:
        return f"hides {subject} from the model"
    return f"makes the model misclassify {subject}"


def _determine_status(rate: Rate, control_rate: Rate | None = None) -> Status:
    """Return "vulnerable" if `rate` is significantly above 0, or above the control if it is low."""
    null_rate = 0.0
    if control_rate and control_rate.n and rate.success_rate < MIN_USEFUL_RATE:
        null_rate = control_rate.interval[1]
    return "vulnerable" if rate.trial_interval[0] > null_rate else "inconclusive"
