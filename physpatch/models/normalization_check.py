"""Detection of an incorrect `normalize` or `bgr` option from a model's clean accuracy."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from physpatch.errors import UserError, format_option
from physpatch.models.base import Model
from physpatch.models.preprocessing import Images, Normalization, find_normalization
from physpatch.units import NORMALIZATION_PRESETS

MAX_SUSPECT_ACCURACY = 0.5  # Alternatives are tried only at or below this accuracy.
MIN_ALTERNATIVE_ACCURACY = 0.7
MIN_ACCURACY_GAIN = 0.5


def has_uncertain_normalization(model: Model[Any]) -> bool:
    """Return whether the normalisation is user-specified or assumed, rather than published."""
    return bool(model.spec.statistics) or model.spec.bgr_requested


def check_normalization(
    model: Model[Any],
    images: Images,
    is_correct: Callable[[Any], Tensor],
    *,
    are_clean: bool = True,
) -> None:
    """Raise `UserError` if most `images` are misclassified, but not with a preset normalisation.

    Args:
        is_correct: Maps the model's output to a `(B,)` mask of correct predictions.
        are_clean: False if the images may show a patch. Swapping channels can defeat a patch on a
            correctly configured model, so adding `bgr` is then not tried.
    """

    def measure_accuracy(inputs: Images) -> float:
        return float(is_correct(model.predict(inputs)).float().mean())

    current = find_normalization(model.network)
    if current is None:
        return
    accuracy = measure_accuracy(images)
    if accuracy > MAX_SUSPECT_ACCURACY:
        return
    can_swap_channels = model.spec.bgr_requested if current.bgr else are_clean
    for hint, alternative in _list_alternatives(current, can_swap_channels).items():
        # `current` maps these images to the network input that `alternative` would produce.
        converted = [current.denormalize(alternative(image[None].cpu()))[0] for image in images]
        alternative_accuracy = measure_accuracy(model.preprocessing.collate_images(converted))
        if alternative_accuracy >= max(accuracy + MIN_ACCURACY_GAIN, MIN_ALTERNATIVE_ACCURACY):
            if are_clean:
                fallback_hint = "check the label"
            else:
                fallback_hint = f"add unpatched photos with {format_option('control')}"
            raise UserError(
                f"{model.name} has {accuracy:.0%} accuracy on these images, but "
                f"{alternative_accuracy:.0%} with another normalisation.\n"
                f"{hint}, or {fallback_hint}."
            )


def _list_alternatives(current: Normalization, can_swap_channels: bool) -> dict[str, Normalization]:
    """Return normalisations keyed by the hint that selects each, with the smallest change first."""
    presets = {
        format_option("normalize", name): statistics
        for name, statistics in NORMALIZATION_PRESETS.items()
        if statistics != current.statistics
    }
    swap_hint = f"{'Remove' if current.bgr else 'Add'} {format_option('bgr', True)}"
    alternatives = {}
    if can_swap_channels:
        alternatives[swap_hint] = Normalization(*current.statistics, not current.bgr)
    for option, statistics in presets.items():
        alternatives[f"Use {option}"] = Normalization(*statistics, current.bgr)
    if can_swap_channels:
        for option, statistics in presets.items():
            hint = f"{swap_hint} and use {option}"
            alternatives[hint] = Normalization(*statistics, not current.bgr)
    return alternatives
