"""Evaluating saved adversarial images on transfer models and behind defences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from physpatch.config import DEFAULT_TRANSFER_MODELS
from physpatch.diffusion.prior import Prior
from physpatch.errors import UserError, format_option
from physpatch.imaging.conversion import to_batch
from physpatch.io.images import read_image
from physpatch.io.jobs import Job
from physpatch.models.classes import ClassNames
from physpatch.models.defences.base import Defence
from physpatch.models.defences.registry import create_defence
from physpatch.models.defences.transforms import purify_images
from physpatch.models.ensemble import Ensemble
from physpatch.models.loading import ModelArgument, ModelOptions, load_ensemble
from physpatch.objectives.base import compute_margins
from physpatch.objectives.registry import create_task_objective
from physpatch.runs.attacks.dataset import AttackDataset
from physpatch.schemas.attacks import AttackResult, ImageResult, TransferRate
from physpatch.schemas.records import Rate

IMAGENET_CLASS_COUNT = 1000

# For one image, this maps a subdirectory to one outcome for each pair of defence and model.
# The outcome is a correct prediction for the clean subdirectory, and a success for the others.
ImageOutcomes = dict[str, list[bool]]


def load_transfer_models(
    model: Ensemble, transfer: ModelArgument | None, options: ModelOptions
) -> Ensemble | None:
    """Return the models that classify the outputs without being attacked, if there are any.

    Args:
        model: The attacked model.
        transfer: The transfer models. None selects `DEFAULT_TRANSFER_MODELS` if `model` has the
            ImageNet classes. `[]` and `["none"]` select no models.
        options: The options with which `model` was loaded.
    """
    if transfer is None:
        if not model.classes.is_compatible_with(ClassNames.create_default(IMAGENET_CLASS_COUNT)):
            return None
        transfer = [name for name in DEFAULT_TRANSFER_MODELS if name not in model.names]
    if transfer in ([], ["none"]):
        return None

    if isinstance(transfer, Ensemble):
        transfer_models = transfer
    else:
        # A model file needs the user's normalisation, whereas a hub model specifies its own.
        references = transfer if isinstance(transfer, list) else [transfer]
        has_model_file = any(Path(str(reference)).is_file() for reference in references)
        transfer_models = load_ensemble(
            options.get("input_size"),
            model=transfer,
            classes=model.options.get("classes"),
            device=str(model.device),
            normalize=options.get("normalize") if has_model_file else None,
            bgr=options.get("bgr") if has_model_file else None,
        )
    if not transfer_models.classes.is_compatible_with(model.classes):
        raise UserError(
            f"{format_option('transfer', transfer_models.names)} and "
            f"{format_option('model', model.names)} have different classes.\n"
            "Use models that have the same classes in the same order."
        )
    return transfer_models


def create_defences(
    names: Sequence[str], prior: Prior | None, strengths: Sequence[float], device: torch.device
) -> list[Defence]:
    """Return the defences to apply to the saved images.

    Args:
        prior: The attacks' diffusion prior, which the "sdedit" defence also uses.
        strengths: The SDEdit strength of each denoiser call of that defence.
    """
    defences = []
    for name in names:
        if name == "none":
            defences.append(Defence(name, lambda images: images, supports_batches=True))
        elif name == "sdedit" and prior is not None:
            purify = partial(purify_images, prior, strengths=strengths)
            defences.append(Defence(name, purify, takes_noise=True))
        else:
            defences.append(create_defence(name, device))
    return defences


@dataclass(frozen=True)
class TransferEvaluator:
    """Classifies the saved images of several attacks with each model behind each defence.

    Attributes:
        job: The directory that has one subdirectory for each key of `results`.
        results: The completed attacks on `dataset`, by name.
        models: The attacked models followed by the transfer models.
    """

    job: Job
    dataset: AttackDataset
    results: Mapping[str, AttackResult]
    models: Ensemble
    defences: Sequence[Defence]

    @property
    def _clean_directory(self) -> str:
        """The first attack's clean images, which are identical to those of the other attacks."""
        return f"{next(iter(self.results))}/clean"

    @property
    def _output_directories(self) -> list[str]:
        return [
            f"{attack_name}/{output_name}"
            for attack_name, result in self.results.items()
            for output_name in result.outputs
        ]

    def compute_rates(self) -> tuple[list[TransferRate], dict[str, list[TransferRate]]]:
        """Return the clean accuracies, and the attack success rates by output subdirectory.

        Each list has one rate for each pair of defence and model. A pair's success rate counts
        only the attacked images whose clean image that pair classifies correctly.
        """
        images = next(iter(self.results.values())).images
        uses_diffusion = any(defence.name == "sdedit" for defence in self.defences)
        outcomes: list[ImageOutcomes] = self.job.map_chunks(
            "defences",
            self._evaluate_chunk,
            images,
            self.dataset.get_batch_size(uses_diffusion),
            ImageOutcomes,
        )
        unique_outcomes = []
        attacked_outcomes = []
        for image, outcome in zip(images, outcomes, strict=True):
            if image.status != "a copy of another":
                unique_outcomes.append(outcome)
            if image.status == "attacked":
                attacked_outcomes.append(outcome)

        clean_accuracies = self._aggregate_outcomes(unique_outcomes, self._clean_directory)
        success_rates = {
            directory: self._aggregate_outcomes(attacked_outcomes, directory, correct_only=True)
            for directory in self._output_directories
        }
        return clean_accuracies, success_rates

    def _evaluate_chunk(self, images: Sequence[ImageResult]) -> Iterator[ImageOutcomes]:
        is_misclassified = self._evaluate_directory(self._clean_directory, images, target=None)
        outcomes = {self._clean_directory: ~is_misclassified}
        if any(image.status == "attacked" for image in images):
            target = self.dataset.target.index if self.dataset.target else None
            for directory in self._output_directories:
                outcomes[directory] = self._evaluate_directory(directory, images, target)
        for index in range(len(images)):
            yield {directory: values[:, index].tolist() for directory, values in outcomes.items()}

    def _evaluate_directory(
        self, directory: str, images: Sequence[ImageResult], target: int | None
    ) -> Tensor:
        """Return `(defences * models, images)` booleans: whether each file is adversarial."""
        paths = [self.job.directory / directory / image.file for image in images]
        saved_images = to_batch(map(read_image, paths)).to(self.models.device)
        labels = torch.tensor([image.label.index for image in images], device=self.models.device)
        objective = create_task_objective(self.models.task, labels, target)
        margins = []
        for defence in self.defences:
            defended = defence(saved_images, self.dataset.seed)
            margins.append(compute_margins(objective, self.models.predict(defended)))
        return (torch.cat(margins) > 0).cpu()

    def _aggregate_outcomes(
        self, outcomes: list[ImageOutcomes], directory: str, *, correct_only: bool = False
    ) -> list[TransferRate]:
        """Return the rate of true outcomes in `directory` for each pair of defence and model.

        Args:
            correct_only: Whether a pair excludes the images that it misclassifies when clean.
        """
        pairs = [(defence.name, name) for defence in self.defences for name in self.models.names]
        rates = []
        for index, (defence_name, model_name) in enumerate(pairs):
            pair_outcomes = [
                outcome[directory][index]
                for outcome in outcomes
                if not correct_only or outcome[self._clean_directory][index]
            ]
            rate = Rate.from_outcomes(pair_outcomes)
            rates.append(TransferRate(**dict(rate), model=model_name, defence=defence_name))
        return rates
