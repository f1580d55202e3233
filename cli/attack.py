"""The digital attack commands: `attack pgd`, `diff-pgd`, `style` and `mpa`, and `compare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import physpatch
from physpatch.config import (
    COMPARED_ATTACKS,
    DEFAULT_COMPARED_ATTACKS,
    DEFAULT_DEFENCES,
    DEFAULT_OPTIMIZATION,
    DEFAULT_TRANSFER_MODELS,
    PAPER_FEATURE_MODEL,
    Norm,
    SDEditGradient,
)
from physpatch.formatting import format_epsilon

from . import options
from .options import COMPARE_MODEL_OPTIONS, OptionValues, add_model_options, add_option_group
from .output import (
    call_api,
    is_main_process,
    print_json,
    print_lines,
    print_notes,
    print_rates,
    print_table,
)

if TYPE_CHECKING:
    from physpatch.schemas.attacks import AttackResult, Comparison

NORM_HELP = "The norm that bounds the perturbation."


def _create_epsilon_option(description: str) -> Any:
    return typer.Option(metavar="EPSILON", help=description)


Images = Annotated[
    list[Path],
    typer.Argument(
        metavar="IMAGES...", help="Files, flat directories, or directories of class directories."
    ),
]
Eps = Annotated[
    str | None,
    _create_epsilon_option(
        "The perturbation budget, for pixel values in [0, 1], such as 8/255. "
        "[default: linf 16/255; l2 3 and l1 60 at 224 px]"
    ),
]
Steps = Annotated[
    int | None,
    typer.Option(help="The number of attack steps. [default: 10; 20 for a multi-norm attack]"),
]
StepSize = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE", help="The step size, such as 2/255. [default: from --eps and --steps]"
    ),
]
EarlyStop = Annotated[
    bool | None,
    typer.Option(
        "--early-stop/--no-early-stop", help="Stop attacking an image at its first success."
    ),
]
Mask = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="An image that is white where pixels are editable."),
]
Metrics = Annotated[
    list[str] | None,
    typer.Option(
        "--metric",
        metavar="NAME",
        help="An extra distortion metric: lpips or wasserstein. Repeatable.",
    ),
]
SDEDIT_OPTIONS = {
    "gradient": Annotated[
        SDEditGradient | None,
        typer.Option(
            help="'exact' differentiates through SDEdit. 'accelerated' treats its Jacobian as the "
            "identity. [default: accelerated]"
        ),
    ],
    "ddim_steps": Annotated[
        int | None, typer.Option(help="The length of the DDIM schedule: the paper's T_s.")
    ],
    "k": Annotated[
        int | None,
        typer.Option(
            "--k", help="The paper's K: SDEdit makes K + 1 denoiser calls. [default: one call]"
        ),
    ],
    "refresh": Annotated[
        int | None,
        typer.Option(help="The number of accelerated steps that reuse one SDEdit. [default: 2]"),
    ],
}
add_sdedit_options = add_option_group("sdedit_options", SDEDIT_OPTIONS)


@add_model_options
def run_pgd_attack(
    images: Images,
    *,
    out: options.ResumableDirectory,
    norm: Annotated[Norm, typer.Option(help=NORM_HELP)] = "linf",
    eps: Eps = None,
    steps: Steps = None,
    step_size: StepSize = None,
    early_stop: EarlyStop = None,
    mask: Mask = None,
    label: options.Label = None,
    target: options.Target = None,
    metrics: Metrics = None,
    preset: options.PresetName = DEFAULT_OPTIMIZATION.preset,
    seed: options.Seed = DEFAULT_OPTIMIZATION.seed,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """Projected gradient descent; with --mask, rPGD. Stops early by default.

    Example: physpatch attack pgd images/ --eps 8/255 --out out/pgd
    """
    result = call_api(
        physpatch.attack,
        method="pgd",
        images=images,
        out=out,
        norm=norm,
        eps=eps,
        steps=steps,
        step_size=step_size,
        early_stop=early_stop,
        mask=mask,
        label=label,
        target=target,
        metrics=metrics,
        preset=preset,
        seed=seed,
        **model_options,
    )
    _print_attack_result(result, as_json=json)


@add_model_options
@add_sdedit_options
def run_diff_pgd_attack(
    images: Images,
    *,
    out: options.ResumableDirectory,
    norm: Annotated[Literal["linf", "l2"], typer.Option(help=NORM_HELP)] = "linf",
    eps: Eps = None,
    steps: Steps = None,
    step_size: StepSize = None,
    early_stop: EarlyStop = None,
    mask: Mask = None,
    prior: options.Prior = DEFAULT_OPTIMIZATION.prior,
    sdedit_options: OptionValues,
    label: options.Label = None,
    target: options.Target = None,
    metrics: Metrics = None,
    preset: options.PresetName = DEFAULT_OPTIMIZATION.preset,
    seed: options.Seed = DEFAULT_OPTIMIZATION.seed,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """PGD through a diffusion prior; with --mask, Diff-rPGD.

    Example: physpatch attack diff-pgd images/ --out out/diff-pgd
    """
    result = call_api(
        physpatch.attack,
        method="diff-pgd",
        images=images,
        out=out,
        norm=norm,
        eps=eps,
        steps=steps,
        step_size=step_size,
        early_stop=early_stop,
        mask=mask,
        prior=prior,
        label=label,
        target=target,
        metrics=metrics,
        preset=preset,
        seed=seed,
        **sdedit_options,
        **model_options,
    )
    _print_attack_result(result, as_json=json)


@add_model_options
@add_sdedit_options
def run_style_attack(
    images: Images,
    *,
    out: options.ResumableDirectory,
    style: Annotated[Path, typer.Option(metavar="FILE", help="The style image.")],
    mask: Mask = None,
    style_mask: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="An image that is white on the region of --style to use."
        ),
    ] = None,
    method: Annotated[
        Literal["diff-pgd", "advcam"],
        typer.Option(help="Style transfer followed by Diff-rPGD, or the AdvCam baseline."),
    ] = "diff-pgd",
    features: Annotated[
        str, typer.Option(help="The timm model that extracts the style features.")
    ] = PAPER_FEATURE_MODEL,
    style_steps: Annotated[
        int | None, typer.Option(help="The number of style-transfer steps. [default: 100]")
    ] = None,
    eps: Eps = None,
    steps: Steps = None,
    prior: options.Prior = DEFAULT_OPTIMIZATION.prior,
    sdedit_options: OptionValues,
    label: options.Label = None,
    target: options.Target = None,
    metrics: Metrics = None,
    preset: options.PresetName = DEFAULT_OPTIMIZATION.preset,
    seed: options.Seed = DEFAULT_OPTIMIZATION.seed,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """Adversarial style transfer into a region of each image.

    Example: physpatch attack style car.jpg --style rust.jpg --mask door.png --out out/style
    """
    result = call_api(
        physpatch.attack,
        method="advcam" if method == "advcam" else "style",
        images=images,
        out=out,
        style=style,
        mask=mask,
        style_mask=style_mask,
        features=features,
        style_steps=style_steps,
        eps=eps,
        steps=steps,
        prior=prior,
        label=label,
        target=target,
        metrics=metrics,
        preset=preset,
        seed=seed,
        **sdedit_options,
        **model_options,
    )
    _print_attack_result(result, as_json=json)


@add_model_options
def run_multi_norm_attack(
    images: Images,
    *,
    out: options.ResumableDirectory,
    eps_linf: Annotated[
        str | None, _create_epsilon_option("The linf budget. [default if no budget is set: 2/255]")
    ] = None,
    eps_l2: Annotated[
        str | None, _create_epsilon_option("The l2 budget. [default if no budget is set: 0.25]")
    ] = None,
    eps_l1: Annotated[
        str | None, _create_epsilon_option("The l1 budget. [default if no budget is set: 4]")
    ] = None,
    method: Annotated[
        Literal["mpa", "msd", "worst"],
        typer.Option(
            help="MPA, or a baseline: Multi Steepest Descent, or the worst case over single-norm "
            "PGD attacks."
        ),
    ] = "mpa",
    steps: Steps = None,
    inner_steps: Annotated[
        int | None,
        typer.Option(
            help="Gradient steps on MPA's mixing coefficients in each attack step. "
            "[default: 0, which is one first-order step]"
        ),
    ] = None,
    early_stop: EarlyStop = None,
    mask: Mask = None,
    label: options.Label = None,
    target: options.Target = None,
    metrics: Metrics = None,
    preset: options.PresetName = DEFAULT_OPTIMIZATION.preset,
    seed: options.Seed = DEFAULT_OPTIMIZATION.seed,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """The Multiple Perturbation Attack. It uses each norm whose budget is set.

    Example: physpatch attack mpa images/ --eps-linf 2/255 --eps-l1 4 --out out/mpa
    """
    result = call_api(
        physpatch.attack,
        method=method,
        images=images,
        out=out,
        eps_linf=eps_linf,
        eps_l2=eps_l2,
        eps_l1=eps_l1,
        steps=steps,
        inner_steps=inner_steps,
        early_stop=early_stop,
        mask=mask,
        label=label,
        target=target,
        metrics=metrics,
        preset=preset,
        seed=seed,
        **model_options,
    )
    _print_attack_result(result, as_json=json)


@add_option_group("model_options", COMPARE_MODEL_OPTIONS)
def compare_attacks(
    images: Images,
    *,
    out: options.ResumableDirectory,
    attacks: Annotated[
        list[str] | None,
        typer.Option(
            "--attack",
            metavar="NAME",
            help=f"An attack to run: {', '.join(COMPARED_ATTACKS)}. Repeatable. "
            f"[default: {', '.join(DEFAULT_COMPARED_ATTACKS)}]",
        ),
    ] = None,
    transfer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL",
            help="A transfer model, which is evaluated but not attacked, or none. Repeatable. "
            f"[default for ImageNet models: {', '.join(DEFAULT_TRANSFER_MODELS)}]",
        ),
    ] = None,
    defences: Annotated[
        list[str] | None,
        typer.Option(
            "--defence",
            metavar="NAME",
            help="A defence to apply to the saved images. The attacks do not adapt to it. "
            f"Repeatable. [default: {', '.join(DEFAULT_DEFENCES)}]",
        ),
    ] = None,
    eps_linf: Annotated[
        str | None, _create_epsilon_option("The linf budget. [default: 16/255]")
    ] = None,
    eps_l2: Annotated[
        str | None, _create_epsilon_option("The l2 budget. [default: 3 at 224 px]")
    ] = None,
    eps_l1: Annotated[
        str | None, _create_epsilon_option("The l1 budget. [default: 60 at 224 px]")
    ] = None,
    steps: Steps = None,
    curves: Annotated[
        bool, typer.Option(help="Plot the success rate against epsilon and the step count.")
    ] = True,
    limit: Annotated[
        int | None, typer.Option(help="The maximum number of images, selected at even intervals.")
    ] = None,
    prior: options.Prior = DEFAULT_OPTIMIZATION.prior,
    label: options.Label = None,
    target: options.Target = None,
    metrics: Metrics = None,
    preset: options.PresetName = DEFAULT_OPTIMIZATION.preset,
    seed: options.Seed = DEFAULT_OPTIMIZATION.seed,
    json: options.Json = False,
    model_options: OptionValues,
) -> None:
    """Compare digital attacks across models and defences.

    Example: physpatch compare images/ --attack pgd --attack diff-pgd --out out/table
    """
    comparison = call_api(
        physpatch.compare,
        images=images,
        out=out,
        attacks=attacks,
        transfer=transfer,
        defences=defences,
        eps_linf=eps_linf,
        eps_l2=eps_l2,
        eps_l1=eps_l1,
        steps=steps,
        curves=curves,
        limit=limit,
        prior=prior,
        label=label,
        target=target,
        metrics=metrics,
        preset=preset,
        seed=seed,
        **model_options,
    )
    _print_comparison(comparison, as_json=json)


def _print_attack_result(result: "AttackResult", *, as_json: bool) -> None:
    if not is_main_process():
        return
    if as_json:
        print_json(result)
        return
    print_lines(f"{result.attack.method}, {result.attack.summary}:")
    print_rates(result.scores, "images")
    print_notes(result.notes)
    print_lines("Mean distortion relative to clean/:")
    print_table(
        [
            (f"  {name}/", _format_distortion(summary.distortion))
            for name, summary in result.outputs.items()
        ]
    )
    print_lines(f"Report: {result.folder / 'report.html'}")


def _format_distortion(distortion: dict[str, float]) -> str:
    """Return the metrics on one line, with the linf distance in the notation of epsilon."""
    return ", ".join(
        f"{name} {format_epsilon(value)}" if name == "linf" else f"{name} {value:.4g}"
        for name, value in distortion.items()
    )


def _print_comparison(comparison: "Comparison", *, as_json: bool) -> None:
    """Print one table for each defence, with a row for each attack and a column for each model."""
    if not is_main_process():
        return
    if as_json:
        print_json(comparison)
        return
    rows = [(row.title, row.cells) for row in comparison.rows]
    rows.append(("control: clean accuracy", comparison.clean_accuracy))
    for defence in dict.fromkeys(rate.defence for rate in comparison.clean_accuracy):
        model_names = [rate.model for rate in comparison.clean_accuracy if rate.defence == defence]
        header = [f"Success rate, defence: {defence}", *model_names]
        body = [
            [f"  {title}", *(rate.brief for rate in rates if rate.defence == defence)]
            for title, rates in rows
        ]
        print_table([header, *body])
        print_lines("")
    print_lines("Brackets show 95% confidence intervals.")
    print_notes(comparison.notes)
    print_lines(f"Report: {comparison.folder / 'report.html'}")
