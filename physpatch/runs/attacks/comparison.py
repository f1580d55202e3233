"""Running several attacks on one dataset, and tabulating them by model and defence."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from physpatch.attacks.base import AuxiliaryNetworks
from physpatch.attacks.config import AttackConfig, IterativeConfig
from physpatch.config import Norm
from physpatch.diffusion.sdedit import sdedit
from physpatch.io.jobs import Job
from physpatch.models.defences.base import Defence
from physpatch.models.ensemble import Ensemble
from physpatch.optim import compute_gradient
from physpatch.reporting.images import build_comparison_gallery
from physpatch.reporting.pages import render_page
from physpatch.reporting.plots import plot_comparison
from physpatch.reporting.tables import (
    build_comparison_rows,
    build_comparison_table,
    to_csv,
    to_latex,
    to_markdown,
)
from physpatch.runs.attacks.curves import compute_success_curves
from physpatch.runs.attacks.dataset import AttackDataset
from physpatch.runs.attacks.runner import AttackRunner
from physpatch.runs.attacks.transfer import TransferEvaluator
from physpatch.schemas.attacks import AttackResult, Comparison, ComparisonRow, TransferRate
from physpatch.schemas.records import Rate

# The four early-stopping runs for the success curves cost about as much as two full attacks.
RELATIVE_CURVE_COST = 2
# The prior is timed on a small image, because its cost is proportional to the image area.
PRIOR_TIMING_SIDE_PX = 64
PRIOR_TIMING_STRENGTH = 0.1


@dataclass(frozen=True)
class ComparisonRunner:
    """Several attacks on one dataset, each evaluated on every model behind every defence.

    Attributes:
        job: The output directory. Each attack writes to a subdirectory with its name.
        configs: The attacks, by name.
        budgets: The epsilon for each norm, which the results record.
        evaluated_models: The attacked models followed by the transfer models.
        defences: Applied to the saved images. The attacks do not adapt to them.
        extra_metrics: Distortion metrics to measure in addition to the defaults.
        include_curves: Whether to compute success curves for the iterative attacks.
    """

    job: Job
    dataset: AttackDataset
    configs: Mapping[str, AttackConfig]
    budgets: Mapping[Norm, float]
    networks: AuxiliaryNetworks
    evaluated_models: Ensemble
    defences: Sequence[Defence]
    extra_metrics: Sequence[str]
    include_curves: bool

    @property
    def _curve_configs(self) -> dict[str, IterativeConfig]:
        return {
            name: config
            for name, config in self.configs.items()
            if self.include_curves and isinstance(config, IterativeConfig)
        }

    def compare_attacks(self) -> Comparison:
        """Run or resume all attacks and evaluations, then write the tables and the report."""
        with self.job.lock():
            results = {name: self._run_attack(name) for name in self.configs}
            evaluator = TransferEvaluator(
                job=self.job,
                dataset=self.dataset,
                results=results,
                models=self.evaluated_models,
                defences=self.defences,
            )
            clean_accuracies, success_rates = evaluator.compute_rates()
            curves = {
                name: compute_success_curves(self.job, self.dataset, name, config, self.networks)
                for name, config in self._curve_configs.items()
            }
        notes = [note for result in results.values() for note in result.notes]
        comparison = Comparison(
            **dict(_compute_worst_case_rate(results)),
            folder=self.job.directory,
            target=self.dataset.target,
            attacked_models=self.dataset.model.names,
            budgets={str(norm): epsilon for norm, epsilon in self.budgets.items()},
            clean_accuracy=clean_accuracies,
            rows=_build_rows(results, success_rates),
            curves=curves,
            notes=list(dict.fromkeys(notes)),
        )
        self._publish_results(comparison, list(results.values()))
        return comparison

    def estimate_duration(self, purification_call_count: int) -> float:
        """Return the expected duration in seconds, from one timed pass of each network.

        Args:
            purification_call_count: The defences' denoiser calls for one image.
        """
        model = self.dataset.model
        width, height = model.preprocessing.size
        image = torch.full((1, 3, height, width), 0.5)
        gradient_seconds = _measure_seconds(
            lambda: compute_gradient(lambda inputs: torch.cat(model.forward(inputs)).sum(), image)
        )
        prediction_seconds = _measure_seconds(lambda: self.evaluated_models.predict(image))
        denoiser_seconds = self._estimate_denoiser_seconds(width * height)

        attack_seconds = 0.0
        for name, config in self.configs.items():
            run_count = 1 + RELATIVE_CURVE_COST if name in self._curve_configs else 1
            attack_seconds += run_count * (
                config.model_pass_count * gradient_seconds
                + config.denoiser_call_count * denoiser_seconds
            )
        # The clean image and every output of every attack are evaluated behind each defence.
        file_count = 1 + sum(len(config.outputs) for config in self.configs.values())
        evaluation_seconds = file_count * (
            len(self.defences) * prediction_seconds + purification_call_count * denoiser_seconds
        )
        images_per_process = len(self.dataset.items) / self.job.process_group.num_processes
        return (attack_seconds + evaluation_seconds) * images_per_process

    def _estimate_denoiser_seconds(self, pixel_count: int) -> float:
        prior = self.networks.prior
        if prior is None:
            return 0.0
        zeros = torch.zeros(1, 3, PRIOR_TIMING_SIDE_PX, PRIOR_TIMING_SIDE_PX)
        seconds = _measure_seconds(lambda: sdedit(prior, zeros, [PRIOR_TIMING_STRENGTH], zeros))
        return seconds * pixel_count / PRIOR_TIMING_SIDE_PX**2

    def _run_attack(self, name: str) -> AttackResult:
        attack_job = Job(self.job.directory / name, self.job.manifest | {"attack": name})
        runner = AttackRunner(
            job=attack_job,
            dataset=self.dataset,
            config=self.configs[name],
            networks=self.networks,
            extra_metrics=self.extra_metrics,
        )
        with attack_job.lock():
            return runner.attack_dataset()

    def _publish_results(self, comparison: Comparison, results: list[AttackResult]) -> None:
        self.job.publish_files(
            {
                "results.csv": lambda: to_csv(build_comparison_rows(comparison)),
                "results.md": lambda: to_markdown(build_comparison_table(comparison)),
                "results.tex": lambda: to_latex(build_comparison_table(comparison)),
                "report.html": lambda: render_page(
                    "comparison.html",
                    comparison=comparison,
                    models=self.dataset.model.identities,
                    plots=plot_comparison(comparison),
                    gallery=build_comparison_gallery(comparison, results),
                ),
                "results.json": comparison.to_json,
            }
        )


def _build_rows(
    results: Mapping[str, AttackResult], success_rates: Mapping[str, list[TransferRate]]
) -> list[ComparisonRow]:
    """Return one row for each output of each attack."""
    rows = []
    for attack_name, result in results.items():
        for output_name, summary in result.outputs.items():
            row_name = attack_name
            if result.prior:
                # These are the Diff-PGD paper's symbols for its two outputs.
                row_name += " x^n_0" if output_name == "purified" else " x^n"
            directory = f"{attack_name}/{output_name}"
            rows.append(
                ComparisonRow(
                    **dict(summary),
                    name=row_name,
                    folder=directory,
                    seconds_per_image=result.seconds_per_image,
                    cells=success_rates[directory],
                )
            )
    return rows


def _compute_worst_case_rate(results: Mapping[str, AttackResult]) -> Rate:
    """Return the fraction of attacked images on which any attack succeeded within its budget."""
    results_by_image = zip(*(result.images for result in results.values()), strict=True)
    successes = [
        any(image.outputs["adversarial"].success for image in image_results)
        for image_results in results_by_image
        if image_results[0].status == "attacked"
    ]
    return Rate.from_outcomes(successes)


def _measure_seconds(function: Callable[[], object]) -> float:
    """Return the duration of a second call, because the first call also selects kernels."""
    function()
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time
