"""`harden`: fine-tune a classifier against adversarial patches, and attack the result."""

from pathlib import Path
from typing import Unpack

from physpatch.config import DEFAULT_HARDENING, HardeningSettings, Range
from physpatch.hardening.data import require_labels
from physpatch.hardening.runner import HardeningRunner, require_trainable
from physpatch.io.datasets import find_images
from physpatch.io.files import PathLike
from physpatch.io.global_state import isolate_global_state
from physpatch.io.jobs import assign_process_device
from physpatch.io.output_directory import require_resumable
from physpatch.io.sources import ImageInputs, resolve_sources
from physpatch.models.loading import ModelOptions, load_ensemble
from physpatch.schemas.hardening import HardeningResult


@isolate_global_state
def harden(
    train: ImageInputs,
    *,
    validation: ImageInputs,
    out: PathLike,
    scale: Range = DEFAULT_HARDENING.scale,
    epochs: int = DEFAULT_HARDENING.epochs,
    max_accuracy_drop: float = DEFAULT_HARDENING.max_accuracy_drop,
    learning_rate: float | None = None,
    batch_size: int | None = None,
    seed: int = DEFAULT_HARDENING.seed,
    **options: Unpack[ModelOptions],
) -> HardeningResult:
    """Fine-tune a copy of a PyTorch classifier with `PatchAdversary`, and write it to `out`.

    If the call is interrupted, repeating it resumes from the last checkpoint.

    Args:
        train: A labelled dataset, as `attack` takes it.
        validation: Other labelled images, for the clean accuracy and the fresh attacks.
        out: The directory for `model.safetensors`, `report.html` and `results.json`.
        scale: The range of the patches' widths, as a fraction of the input's short side.
        max_accuracy_drop: The limit on the loss of validation accuracy. 0.02 is two points.
        learning_rate: AdamW's peak rate. The default is derived from the network's size.
        batch_size: The clean images in each step of each process, by default 8 to 32.
        options: The options of `load_model`.

    Example:
        >>> physpatch.harden("train", validation="val", model=network, out="hardened").weights
    """
    settings = HardeningSettings(
        scale=scale,
        epochs=epochs,
        max_accuracy_drop=max_accuracy_drop,
        learning_rate=learning_rate,
        batch_size=batch_size,
        seed=seed,
    )
    directory = require_resumable(Path(out))
    model = load_ensemble(**assign_process_device(options))
    require_trainable(model)
    training_items = find_images(resolve_sources(train, "train"))
    validation_items = find_images(resolve_sources(validation, "validation"))
    require_labels([*training_items, *validation_items])
    runner = HardeningRunner(model, training_items, validation_items, settings, directory, options)
    return runner.run_job()
