"""`attack`: one digital attack on an image, a directory or a dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from physpatch.attacks.config import AttackConfig
from physpatch.attacks.registry import get_config_class
from physpatch.config import DEFAULT_OPTIMIZATION, PAPER_FEATURE_MODEL, MetricName
from physpatch.errors import UserError, format_option
from physpatch.io.datasets import find_images
from physpatch.io.files import PathLike
from physpatch.io.fingerprints import compute_fingerprint
from physpatch.io.global_state import isolate_global_state
from physpatch.io.images import read_image, read_mask
from physpatch.io.jobs import Job, assign_process_device
from physpatch.io.sources import ImageInput, ImageInputs, resolve_source, resolve_sources
from physpatch.models.loading import load_ensemble, pop_model_options
from physpatch.models.manifest import compute_network_fingerprint
from physpatch.runs.attacks.dataset import AttackDataset
from physpatch.runs.attacks.distortion import validate_metrics
from physpatch.runs.attacks.runner import AttackRunner, load_auxiliary_networks
from physpatch.schemas.attacks import AttackResult


@isolate_global_state
def attack(
    method: str,
    images: ImageInputs,
    *,
    out: PathLike,
    label: str | int | None = None,
    target: str | int | None = None,
    mask: ImageInput | None = None,
    style: ImageInput | None = None,
    style_mask: ImageInput | None = None,
    features: str = PAPER_FEATURE_MODEL,
    prior: PathLike = DEFAULT_OPTIMIZATION.prior,
    metrics: Sequence[MetricName] = (),
    seed: int = DEFAULT_OPTIMIZATION.seed,
    **options: Any,
) -> AttackResult:
    """Run a digital attack on `images`, and save the adversarial examples and a report.

    Args:
        method: "pgd", "diff-pgd", "style", "advcam", "mpa", "msd" or "worst".
        images: Files, flat directories, directories of class directories, in-memory images, or
            a torch `Dataset` or `DataLoader` of images or of (image, label) pairs.
        out: The output directory. An identical call resumes an interrupted attack in it.
        label: The true class of every image. The default is the class directory's name, the
            row of `labels.csv` or the dataset's label, and otherwise the model's prediction.
        target: The target class. The default is an untargeted attack.
        mask: An image that is white where pixels are editable.
        style: The style image, which "style" and "advcam" require.
        style_mask: An image that is white on the region of `style` to use.
        features: The timm model that extracts the style features.
        prior: The diffusion prior for "diff-pgd" and "style".
        metrics: Extra distortion metrics: "lpips" and "wasserstein".
        seed: Combined with each image's pixels to seed its noise.
        options: The attack's options, such as `eps`, `steps` and `preset`, and the options of
            `load_model`.

    Example:
        >>> physpatch.attack("pgd", "images", eps="8/255", out="out/pgd").robust_accuracy
    """
    sources = resolve_sources(images, "images")
    mask_source = None if mask is None else resolve_source(mask, "mask")
    config_class = get_config_class(method)
    style_image, style_mask_image = _read_style_images(config_class, style, style_mask)
    items = find_images(sources)
    model = load_ensemble(**assign_process_device(pop_model_options(options)))
    config = config_class.from_options(
        model.preprocessing.size, has_mask=mask is not None, **options
    )
    config.validate_requirements(is_targeted=target is not None)
    dataset = AttackDataset(items, model, label=label, target=target, seed=seed, mask=mask_source)
    validate_metrics(metrics)

    manifest = dataset.build_manifest() | {
        "settings": dict(config),
        "prior": compute_network_fingerprint(prior) if config.uses_prior else None,
        "style": compute_fingerprint(style_image, style_mask_image) if config.uses_style else None,
        "features": compute_network_fingerprint(features) if config.uses_style else None,
        "metrics": sorted(metrics),
    }
    job = Job(Path(out), manifest)
    dataset.prepare_model()
    networks = load_auxiliary_networks(
        model,
        job.directory,
        prior_name=str(prior) if config.uses_prior else None,
        style_image=style_image,
        style_mask=style_mask_image,
        feature_model_name=features,
    )
    runner = AttackRunner(job, dataset, config, networks, extra_metrics=metrics)
    with job.lock():
        return runner.attack_dataset()


def _read_style_images(
    config_class: type[AttackConfig], style: ImageInput | None, style_mask: ImageInput | None
) -> tuple[Image.Image | None, Image.Image | None]:
    """Return the style image and its mask. A style image is required if and only if it is used."""
    method = config_class.get_method_name()
    if style is None:
        if config_class.uses_style:
            raise UserError(
                f"The {method} attack requires a style image.\nSet {format_option('style')}."
            )
        return None, None
    if not config_class.uses_style:
        raise UserError(
            f"The {method} attack has no option {format_option('style')}.\n"
            "Remove it, or use the style or advcam attack."
        )
    style_image = read_image(resolve_source(style, "style"))
    if style_mask is None:
        return style_image, None
    return style_image, read_mask(resolve_source(style_mask, "style_mask"), style_image.size)
