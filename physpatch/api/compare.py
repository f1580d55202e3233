"""`compare`: a table of attack success rates by attack, model and defence."""

import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, get_args

from physpatch.attacks.config import AttackConfig, IterativeConfig, resolve_epsilon
from physpatch.attacks.registry import get_config_class
from physpatch.config import (
    COMPARED_ATTACKS,
    DEFAULT_COMPARED_ATTACKS,
    DEFAULT_DEFENCES,
    DEFAULT_OPTIMIZATION,
    NORMS,
    DefenceName,
    Epsilon,
    MetricName,
    Norm,
    Preset,
)
from physpatch.diffusion.sdedit import compute_ddim_strengths
from physpatch.errors import UserError, format_option
from physpatch.formatting import format_duration
from physpatch.io.datasets import find_images
from physpatch.io.files import PathLike
from physpatch.io.global_state import isolate_global_state
from physpatch.io.jobs import Job, assign_process_device
from physpatch.io.output_directory import SIGNATURES_KEY
from physpatch.io.sources import ImageInputs, resolve_sources
from physpatch.models.defences.transforms import PURIFICATION_STRENGTHS
from physpatch.models.ensemble import Ensemble
from physpatch.models.loading import ModelArgument, ModelOptions, load_ensemble
from physpatch.models.manifest import build_model_manifest, compute_network_fingerprint
from physpatch.runs.attacks.comparison import ComparisonRunner
from physpatch.runs.attacks.dataset import AttackDataset
from physpatch.runs.attacks.distortion import validate_metrics
from physpatch.runs.attacks.runner import load_auxiliary_networks
from physpatch.runs.attacks.transfer import create_defences, load_transfer_models
from physpatch.schemas.attacks import Comparison

logger = logging.getLogger(__name__)

PURIFICATION_STRENGTHS_BY_PRESET: dict[Preset, Sequence[float]] = {
    "default": PURIFICATION_STRENGTHS,
    "paper": compute_ddim_strengths(ddim_steps=50, k=5),
}


@isolate_global_state
def compare(
    images: ImageInputs,
    *,
    out: PathLike,
    attacks: Sequence[str] = DEFAULT_COMPARED_ATTACKS,
    transfer: ModelArgument | None = None,
    defences: Sequence[DefenceName] = DEFAULT_DEFENCES,
    eps_linf: Epsilon | None = None,
    eps_l2: Epsilon | None = None,
    eps_l1: Epsilon | None = None,
    steps: int | None = None,
    preset: Preset = DEFAULT_OPTIMIZATION.preset,
    curves: bool = True,
    limit: int | None = None,
    metrics: Sequence[MetricName] = (),
    label: str | int | None = None,
    target: str | int | None = None,
    prior: PathLike = DEFAULT_OPTIMIZATION.prior,
    seed: int = DEFAULT_OPTIMIZATION.seed,
    **options: Unpack[ModelOptions],
) -> Comparison:
    """Run each attack on the model, then evaluate its outputs on every model and defence.

    Args:
        attacks: Names such as "pgd", "pgd-l2", "diff-pgd" and "mpa". None of them stops early.
        transfer: Models that are evaluated but not attacked. An ImageNet model has two by default.
        defences: Any of "none", "jpeg", "lgs" and "sdedit". The attacks do not adapt to these.
            For an adaptive attack, pass the defence as the model option `defence`.
        eps_linf, eps_l2, eps_l1: The perturbation budget of every attack under that norm.
        steps, preset: Applied to every attack.
        curves: Whether to plot the success rate against epsilon and the step count, which takes
            four more runs of each attack.
        limit: The maximum number of images. They are selected at even intervals.
        images, out, metrics, label, target, prior, seed, options: As for `attack`.

    Example:
        >>> physpatch.compare("images", attacks=["pgd", "mpa"], out="out/table").rows
    """
    sources = resolve_sources(images, "images")
    _validate_choices(attacks, COMPARED_ATTACKS, keyword="attacks", flag="--attack")
    _validate_choices(defences, get_args(DefenceName), keyword="defences", flag="--defence")
    if limit is not None and limit < 1:
        raise UserError(f"{format_option('limit', limit)} is out of range.\nUse 1 or more.")
    items = find_images(sources)
    model = load_ensemble(**assign_process_device(options))
    input_size = model.preprocessing.size
    budgets = {
        norm: resolve_epsilon(norm, eps, input_size, keyword=f"eps_{norm}")
        for norm, eps in zip(NORMS, (eps_linf, eps_l2, eps_l1), strict=True)
    }
    configs = {name: _create_config(name, input_size, budgets, steps, preset) for name in attacks}
    for config in configs.values():
        config.validate_requirements(is_targeted=target is not None)
    dataset = AttackDataset(items, model, label=label, target=target, seed=seed, limit=limit)
    transfer_models = load_transfer_models(model, transfer, options)
    validate_metrics(metrics)

    uses_prior = "sdedit" in defences or any(config.uses_prior for config in configs.values())
    manifest = _add_transfer_models(dataset.build_manifest(), transfer_models) | {
        "settings": [(name, dict(config)) for name, config in configs.items()],
        "budgets": budgets,
        "defences": [*defences, preset],
        "prior": compute_network_fingerprint(prior) if uses_prior else None,
        "metrics": sorted(metrics),
        "curves": curves,
    }
    job = Job(Path(out), manifest)
    dataset.prepare_model()
    networks = load_auxiliary_networks(
        model, job.directory, prior_name=str(prior) if uses_prior else None
    )
    evaluated_models = dataset.model
    if transfer_models is not None:
        members = [*dataset.model.members, *transfer_models.members]
        evaluated_models = Ensemble(members, model.device)
    strengths = PURIFICATION_STRENGTHS_BY_PRESET[preset]
    runner = ComparisonRunner(
        job=job,
        dataset=dataset,
        configs=configs,
        budgets=budgets,
        networks=networks,
        evaluated_models=evaluated_models,
        defences=create_defences(defences, networks.prior, strengths, model.device),
        extra_metrics=metrics,
        include_curves=curves,
    )
    seconds = runner.estimate_duration(len(strengths) if "sdedit" in defences else 0)
    _log_duration(len(dataset.items), seconds)
    return runner.compare_attacks()


def _validate_choices(
    names: Sequence[str], choices: Collection[str], *, keyword: str, flag: str
) -> None:
    """Require at least one name, and only names that are in `choices`."""
    hint = f"Choose from {', '.join(choices)}."
    if not names:
        raise UserError(f"{format_option(keyword, flag=flag)} is empty.\n{hint}")
    for name in names:
        if name not in choices:
            raise UserError(f"{format_option(keyword, name, flag=flag)} is not supported.\n{hint}")


def _create_config(
    name: str,
    input_size: tuple[int, int],
    budgets: Mapping[Norm, float],
    steps: int | None,
    preset: Preset,
) -> AttackConfig:
    """Return the config for a key of `COMPARED_ATTACKS`."""
    method, norms = COMPARED_ATTACKS[name]
    config_class = get_config_class(method)
    options: dict[str, Any] = {"budgets": {norm: budgets[norm] for norm in norms}}
    if issubclass(config_class, IterativeConfig):
        # Adversarial examples that stop at their first success transfer poorly.
        options |= {"steps": steps, "early_stop": False}
    # The Diff-PGD paper's transfer and purification experiments use its regional settings.
    return config_class.from_options(input_size, preset, has_mask=True, **options)


def _add_transfer_models(
    manifest: dict[str, Any], transfer_models: Ensemble | None
) -> dict[str, Any]:
    """Return `manifest` with the entries that identify `transfer_models`."""
    if transfer_models is None:
        return manifest | {"transfer models": None}
    transfer_manifest: dict[str, Any] = build_model_manifest(transfer_models)
    # Signatures are compared with a tolerance, which applies only to this top-level key.
    signatures = [*manifest[SIGNATURES_KEY], *transfer_manifest.pop(SIGNATURES_KEY)]
    return manifest | {SIGNATURES_KEY: signatures, "transfer models": transfer_manifest}


def _log_duration(image_count: int, seconds: float) -> None:
    logger.info(
        "Comparing on %d images will take about %s on this machine. %s, %s and %s shorten it.",
        image_count,
        format_duration(seconds),
        format_option("limit"),
        format_option("curves", False),
        format_option("defences", ["none"], flag="--defence"),
    )
