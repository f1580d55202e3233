"""The reports' plots. Each public function returns SVG documents, keyed by their alt text."""

import io
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from physpatch.formatting import format_area
from physpatch.schemas.attacks import Comparison
from physpatch.schemas.hardening import HardeningResult
from physpatch.schemas.records import Rate
from physpatch.schemas.runs import Run

FIGURE_SIZE_INCHES = 3.8, 2.7
WIDE_FIGURE_SIZE_INCHES = 6.4, 3.8
LINE_COLOR = "#1f5fa8"
TRAINING_RANGE_COLOR = "#e6eef7"
SWEEP_LABELS = {
    "scale": "Scale (width / photo's short side)",
    "tilt_deg": "Tilt (degrees)",
    "exposure": "Exposure (gain)",
}


def plot_history(run: Run) -> dict[str, bytes]:
    """Plot the training success rate and the distance from the artwork against the step."""
    steps = [point.step for point in run.history]
    success_axes = _create_rate_axes("Step", "Training success rate")
    success_axes.plot(steps, [point.success_rate for point in run.history], color=LINE_COLOR)
    success_axes.axhline(run.settings.search.success, color="gray", linestyle=":")
    distance_axes = _create_axes("Step", "Distance from the artwork")
    distance_axes.plot(steps, [point.distance for point in run.history], color=LINE_COLOR)
    distance_axes.set_ylim(bottom=0)
    return {
        "Success rate during optimisation": _to_svg(success_axes),
        "Distance during optimisation": _to_svg(distance_axes),
    }


def plot_sweeps(run: Run) -> dict[str, bytes]:
    """Plot the simulated success rate against each swept EOT parameter."""
    plots = {}
    for parameter, points in run.sweeps.items():
        axes = _create_rate_axes(SWEEP_LABELS[parameter], "Simulated success rate")
        axes.axvspan(*getattr(run.settings.transforms, parameter), color=TRAINING_RANGE_COLOR)
        _plot_rates(axes, points, LINE_COLOR, "Patch")
        if parameter == "scale":
            _annotate_scale_sweep(axes, run)
        plots[SWEEP_LABELS[parameter]] = _to_svg(axes)
    return plots


def plot_comparison(comparison: Comparison) -> dict[str, bytes]:
    """Plot each attack's success rate against the perturbation budget and the step count."""
    if not comparison.curves:
        return {}
    epsilon_axes = _create_rate_axes("Fraction of epsilon", "Attack success rate")
    step_axes = _create_rate_axes("Steps", "Attack success rate")
    for index, (attack_name, curves) in enumerate(comparison.curves.items()):
        _plot_rates(epsilon_axes, curves.budget, f"C{index}", attack_name)
        _plot_rates(step_axes, curves.steps, f"C{index}", attack_name)
    step_axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    step_axes.legend(fontsize="small", edgecolor="none", framealpha=0.9)
    return {
        "Success rate against epsilon": _to_svg(epsilon_axes),
        "Success rate against steps": _to_svg(step_axes),
    }


def plot_hardening(result: HardeningResult) -> dict[str, bytes]:
    """Plot the success rate of fresh attacks against the patch's area, before and after."""
    axes = _create_rate_axes("Patch area", "Simulated success rate", WIDE_FIGURE_SIZE_INCHES)
    axes.axvspan(*np.square(result.settings.scale), color=TRAINING_RANGE_COLOR)
    curves = {
        "before": (f"Before (clean accuracy {result.accuracy_before.success_rate:.1%})", "#a40e26"),
        "after": (f"After (clean accuracy {result.accuracy_after.success_rate:.1%})", LINE_COLOR),
        "transferred": ("After, transferred patches", "#9a6700"),
        "control_after": ("After, random patches", "gray"),
    }
    for name, (label, color) in curves.items():
        _plot_rates(
            axes, [(point.area, getattr(point, name)) for point in result.curve], color, label
        )
    areas = [point.area for point in result.curve]
    axes.set_xscale("log")
    axes.set_xticks(areas, list(map(format_area, areas)))
    axes.minorticks_off()
    axes.legend(fontsize="small", frameon=False)
    return {"Success rate against patch area": _to_svg(axes)}


def _annotate_scale_sweep(axes: Axes, run: Run) -> None:
    """Add the unmodified artwork's curve, and a secondary axis in millimetres."""
    if run.artwork_by_scale:
        _plot_rates(axes, run.artwork_by_scale, "gray", "Unmodified artwork")
        axes.legend(fontsize="small", frameon=False)
    mm_per_scale = run.settings.size_mm / fmean(run.settings.transforms.scale)
    width_axis = axes.secondary_xaxis(
        "top", (partial(np.multiply, mm_per_scale), partial(np.multiply, 1 / mm_per_scale))
    )
    width_axis.set_xlabel("Printed width at nominal distance (mm)")


def _plot_rates(axes: Axes, points: Sequence[tuple[float, Rate]], color: str, label: str) -> None:
    """Plot `(x, rate)` pairs as a line, with each confidence interval as an error bar."""
    x_values = [x for x, _ in points]
    success_rates = [rate.success_rate for _, rate in points]
    lower_bounds, upper_bounds = zip(*(rate.interval for _, rate in points), strict=True)
    axes.plot(x_values, success_rates, "o-", color=color, markersize=4, label=label)
    axes.vlines(x_values, lower_bounds, upper_bounds, color, alpha=0.4)


def _create_axes(
    x_label: str, y_label: str, size_inches: tuple[float, float] = FIGURE_SIZE_INCHES
) -> Axes:
    axes = Figure(figsize=size_inches, layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _create_rate_axes(
    x_label: str, y_label: str, size_inches: tuple[float, float] = FIGURE_SIZE_INCHES
) -> Axes:
    axes = _create_axes(x_label, y_label, size_inches)
    axes.set_ylim(-0.03, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _to_svg(axes: Axes) -> bytes:
    buffer = io.BytesIO()
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()
