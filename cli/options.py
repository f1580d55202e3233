"""Options that several commands share, and the option groups for models and EOT ranges."""

import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from physpatch.config import (
    DEFAULT_MODEL,
    RANGE_NAMES,
    PaperSize,
    Preset,
    Range,
    Region,
    ResizeMode,
    TransformRanges,
)
from physpatch.units import Interpolation

CommandFunction = Callable[..., None]
OptionGroup = Mapping[str, Any]  # It maps a parameter name to its annotated type.
OptionValues = dict[str, Any]  # It maps the name of each option that is set to its value.

Label = Annotated[
    str | None, typer.Option(metavar="CLASS", help="The true class, by name or index.")
]
Target = Annotated[
    str | None, typer.Option(metavar="CLASS", help="The target class. [default: untargeted]")
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or mps. [default: the fastest available]")
]
Seed = Annotated[int, typer.Option(help="The random seed. The same seed gives the same files.")]
Json = Annotated[bool, typer.Option("--json", help="Print only one JSON document on stdout.")]
ResumableDirectory = Annotated[
    Path,
    typer.Option(metavar="DIR", help="A new output directory. The same command resumes in it."),
]
Prior = Annotated[
    str,
    typer.Option(
        help="The diffusion prior: a pixel-space diffusers model (hub id or directory), adm, or "
        "the ADM checkpoint file."
    ),
]
PresetName = Annotated[
    Preset, typer.Option(help="'paper' selects the slower, published hyperparameters.")
]
Paper = Annotated[PaperSize, typer.Option(help="The page size of the PDF.")]
Wrap = Annotated[
    str | None,
    typer.Option(
        metavar="SIZE",
        help="The diameter of the upright cylinder, such as a mug, that the sticker wraps around.",
    ),
]
MinSsim = Annotated[
    float | None,
    typer.Option(metavar="SSIM", help="The minimum SSIM between the patch and the artwork."),
]
Boxes = Annotated[
    Path | None,
    typer.Option(
        metavar="PATH",
        help="The object's bounding box in each photo: a directory of YOLO .txt files, or a COCO "
        ".json. [default: estimated with the model]",
    ),
]
Digital = Annotated[
    bool,
    typer.Option("--digital", help="Paste the patch unchanged, with no printer or camera."),
]
PROFILE_OPTION = typer.Option(
    metavar="FILE", help="A printer profile from `calibrate fit`, or an ICC profile."
)


def _create_range_option(name: str) -> Any:
    """Return the annotated type for a field of `TransformRanges`, with its description."""
    field = TransformRanges.model_fields[name]
    low, high = field.default
    description = f"{field.description} [default: {low:g} {high:g}]"
    return Annotated[Range | None, typer.Option(metavar="MIN MAX", help=description)]


PatchRegion = Annotated[
    Region | None,
    typer.Option(metavar="X0 Y0 X1 Y1", help=TransformRanges.model_fields["region"].description),
]
RANGE_OPTIONS: OptionGroup = {"region": PatchRegion} | {
    name: _create_range_option(name) for name in RANGE_NAMES if name != "region"
}

DEFENCE_HELP = (
    "jpeg, lgs, sdedit or file.py:function: an input defence that is part of the model, so the "
    "attack adapts to it."
)
MODEL_OPTIONS: OptionGroup = {
    "model": Annotated[
        list[str] | None,
        typer.Option(
            help="A timm name, a Hugging Face id, a directory, a file, or file.py:function. "
            f"Repeat it for an ensemble. [default: {DEFAULT_MODEL}]"
        ),
    ],
    "weights": Annotated[
        str | None,
        typer.Option(
            metavar="FILE", help="A checkpoint for the architecture: .pth, .ckpt or .safetensors."
        ),
    ],
    "normalize": Annotated[
        str | None,
        typer.Option(
            help='The input normalisation: imagenet, none, 0-255, or "M M M / S S S" for the '
            "means and standard deviations. Most model files require it."
        ),
    ],
    "bgr": Annotated[
        bool | None, typer.Option("--bgr", help="The model expects BGR channel order.")
    ],
    "input_size": Annotated[
        str | None,
        typer.Option(
            metavar="PX",
            help="The input size, such as 224, or 240x320 (height x width). "
            "[default: from the model]",
        ),
    ],
    "classes": Annotated[
        str | None,
        typer.Option(metavar="FILE", help="The model's class names: text, CSV, JSON or YAML."),
    ],
    "multi_label": Annotated[
        bool | None,
        typer.Option("--multi-label", help="Treat each output as an independent binary label."),
    ],
    "surrogate": Annotated[
        str | None, typer.Option(metavar="MODEL", help="Compute the gradients with this model.")
    ],
    "resize": Annotated[
        ResizeMode | None,
        typer.Option(
            help="How your deployed system fits a photo to the input size. "
            "[default: from the model]"
        ),
    ],
    "crop_pct": Annotated[
        float | None,
        typer.Option(
            help="The crop size divided by the resize size: 0.875 for Resize(256) and "
            "CenterCrop(224). [default: from the model, or 1]"
        ),
    ],
    "interpolation": Annotated[
        Interpolation | None,
        typer.Option(help="The resize filter. [default: from the model, or bilinear]"),
    ],
    "defence": Annotated[str | None, typer.Option(metavar="NAME", help=DEFENCE_HELP)],
    "threshold": Annotated[
        float | None,
        typer.Option(help="A detector's confidence threshold. [default: that of its runtime]"),
    ],
    "nms_iou": Annotated[
        float | None,
        typer.Option(help="A detector's NMS IoU threshold. [default: that of its runtime]"),
    ],
    "device": Device,
}
# In `compare`, `--defence` selects the table's defences, so the model's defence is `--through`.
COMPARE_MODEL_OPTIONS: OptionGroup = {
    **MODEL_OPTIONS,
    "defence": Annotated[
        str | None, typer.Option("--through", metavar="DEFENCE", help=DEFENCE_HELP)
    ],
}


def add_option_group(
    parameter_name: str, group: OptionGroup
) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that exposes one keyword-only parameter as a group of options.

    Typer sees each option of `group`, with a default of None, in place of `parameter_name`. The
    command receives the options that are set, as `OptionValues`.
    """

    def decorate_command(command: CommandFunction) -> CommandFunction:
        @wraps(command)
        def run_command(**values: Any) -> None:
            group_values = {name: values.pop(name) for name in group}
            command(**values, **{parameter_name: omit_unset_options(group_values)})

        parameters = []
        for parameter in inspect.signature(command).parameters.values():
            if parameter.name == parameter_name:
                parameters += [create_parameter(name, group[name]) for name in group]
            else:
                parameters.append(parameter)
        set_signature(run_command, parameters)
        return run_command

    return decorate_command


add_model_options = add_option_group("model_options", MODEL_OPTIONS)


def create_parameter(name: str, annotation: Any) -> inspect.Parameter:
    """Return a keyword-only parameter with a default of None."""
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def set_signature(function: CommandFunction, parameters: list[inspect.Parameter]) -> None:
    """Set the signature and the annotations from which Typer derives a command's options."""
    vars(function)["__signature__"] = inspect.Signature(parameters)
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}


def omit_unset_options(values: Mapping[str, Any]) -> OptionValues:
    """Remove None and empty lists, so that the library's defaults apply to those keywords."""
    return {name: value for name, value in values.items() if value is not None and value != []}
