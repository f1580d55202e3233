"""Running one attack on a dataset, saving its images, and scoring the saved files."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image
from torch import Tensor

from physpatch.attacks import registry
from physpatch.attacks.base import AttackBatch, AttackOutput, AuxiliaryNetworks
from physpatch.attacks.config import AttackConfig
from physpatch.attacks.norms import compute_norm, split_delta
from physpatch.config import PAPER_FEATURE_MODEL
from physpatch.diffusion.prior import load_prior
from physpatch.imaging.conversion import encode_image, to_batch, to_image
from physpatch.io.datasets import DatasetItem
from physpatch.io.images import read_image
from physpatch.io.jobs import Job
from physpatch.io.model_paths import to_portable_path
from physpatch.losses.style import StyleReference
from physpatch.models.ensemble import Ensemble
from physpatch.models.features import load_feature_extractor
from physpatch.objectives.base import is_adversarial
from physpatch.objectives.predictions import create_class_label, decode_predictions
from physpatch.reporting.images import build_attack_gallery, draw_norm_map
from physpatch.reporting.notes import collect_attack_notes
from physpatch.reporting.pages import render_page
from physpatch.reporting.tables import build_attack_rows, to_csv
from physpatch.runs.attacks.dataset import AttackDataset, get_attacked_indices
from physpatch.runs.attacks.distortion import measure_distortion
from physpatch.schemas.attacks import (
    AttackResult,
    AttackStatus,
    ImageResult,
    OutputResult,
    OutputSummary,
    UnreadableFile,
)
from physpatch.schemas.records import Rate

PNG_COMPRESSION_LEVEL = 1  # This is zlib's fastest level.


def load_auxiliary_networks(
    model: Ensemble,
    output_directory: Path,
    *,
    prior_name: str | None,
    style_image: Image.Image | None = None,
    style_mask: Image.Image | None = None,
    feature_model_name: str = PAPER_FEATURE_MODEL,
) -> AuxiliaryNetworks:
    """Load the diffusion prior and the style reference onto the device of `model`.

    Args:
        output_directory: A local prior's path is recorded relative to this directory.
        prior_name: The prior's hub id or path, or None to load no prior.
        style_image: The image whose style is transferred, or None to load no style reference.
        style_mask: White where the style of `style_image` is measured.
        feature_model_name: The timm model that extracts the style features.
    """
    prior = None
    portable_name = None
    if prior_name is not None:
        prior = load_prior(prior_name, model.device)
        portable_name = to_portable_path(prior_name, output_directory)
    style = None
    if style_image is not None:
        extract_features = load_feature_extractor(feature_model_name, model.device)
        style = StyleReference.from_image(
            style_image, style_mask, model.preprocessing.size, extract_features, model.device
        )
    return AuxiliaryNetworks(prior=prior, style=style, prior_name=portable_name)


@dataclass(frozen=True)
class AttackRunner:
    """One attack on one dataset.

    Attributes:
        job: The output directory. The caller must hold its lock.
        extra_metrics: Distortion metrics to measure in addition to the defaults.
    """

    job: Job
    dataset: AttackDataset
    config: AttackConfig
    networks: AuxiliaryNetworks
    extra_metrics: Sequence[str]

    def attack_dataset(self) -> AttackResult:
        """Attack each chunk that is not yet complete, then write the results and the report."""
        records: list[ImageResult | UnreadableFile] = self.job.map_chunks(
            self.config.method,
            self._attack_chunk,
            self.dataset.items,
            self.dataset.get_batch_size(self.config.uses_prior),
            ImageResult | UnreadableFile,
        )
        result = self._summarize_results(
            images=[record for record in records if isinstance(record, ImageResult)],
            unreadable_files=[record for record in records if isinstance(record, UnreadableFile)],
        )
        self.job.publish_files(
            {
                "results.csv": lambda: to_csv(build_attack_rows(result)),
                "report.html": lambda: render_page(
                    "attack.html",
                    result=result,
                    models=self.dataset.model.identities,
                    gallery=build_attack_gallery(result),
                ),
                "results.json": result.to_json,
            }
        )
        return result

    def _attack_chunk(
        self, chunk_items: Sequence[DatasetItem]
    ) -> Iterator[ImageResult | UnreadableFile]:
        """Attack one batch, save its images, and yield a record for each item."""
        items, batch, unreadable_files = self.dataset.read_chunk(chunk_items)
        yield from unreadable_files
        if batch is None:
            return
        clean_outputs = batch.model.predict(batch.images)
        clean_predictions = decode_predictions(self.dataset.model, clean_outputs)
        statuses = self.dataset.get_statuses(items, batch, clean_outputs)
        attacked_indices = get_attacked_indices(statuses)

        start_time = time.perf_counter()
        clean_batch = batch.images.cpu()
        output = self._attack_subset(batch, attacked_indices, clean_batch)
        seconds_per_image = (time.perf_counter() - start_time) / max(len(attacked_indices), 1)

        clean_images = self._save_images("clean", items, clean_batch)
        output_results = {}
        for name in self.config.outputs:
            images = output.extra_images.get(name, output.adversarial)
            saved_images = self._save_images(name, items, images)
            output_results[name] = self._score_images(saved_images, clean_images, batch, statuses)

        labels = batch.labels.tolist()
        for index, item in enumerate(items):
            is_attacked = statuses[index] == "attacked"
            partial_norms = {}
            if is_attacked and len(self.config.budgets) > 1 and output.norm_indices is not None:
                delta = output.adversarial[index] - clean_batch[index]
                partial_norms = self._save_norm_map(item, delta, output.norm_indices[index])
            yield ImageResult(
                file=item.name,
                status=statuses[index],
                label=create_class_label(labels[index], batch.model.classes),
                clean=clean_predictions[index],
                outputs={name: results[index] for name, results in output_results.items()},
                shares=partial_norms,
                steps=int(output.step_counts[index]),
                seconds=round(seconds_per_image, 4) if is_attacked else 0,
            )

    def _attack_subset(
        self, batch: AttackBatch, attacked_indices: list[int], clean_batch: Tensor
    ) -> AttackOutput:
        """Attack the images at `attacked_indices`, and return a CPU output for the whole batch.

        The other images are unchanged in every output, and have a step count of 0.

        Args:
            clean_batch: `batch.images` on the CPU.
        """
        step_counts = torch.zeros(len(batch), dtype=torch.long)
        if not attacked_indices:
            return AttackOutput(clean_batch, step_counts)
        indices = torch.tensor(attacked_indices)
        output = registry.run_attack(
            batch[indices.to(batch.images.device)], self.config, self.networks
        )
        norm_indices = None
        if output.norm_indices is not None:
            norm_indices = torch.zeros(batch.images.shape, dtype=torch.long)
            norm_indices[indices] = output.norm_indices.cpu()
        return AttackOutput(
            adversarial=clean_batch.index_copy(0, indices, output.adversarial.cpu()),
            step_counts=step_counts.index_copy(0, indices, output.step_counts.cpu()),
            norm_indices=norm_indices,
            extra_images={
                name: clean_batch.index_copy(0, indices, images.cpu())
                for name, images in output.extra_images.items()
            },
        )

    def _save_images(
        self, subdirectory: str, items: list[DatasetItem], images: Tensor
    ) -> list[Image.Image]:
        """Write `images` as PNG files, and return them as decoded from those files."""
        saved_images = []
        for item, image in zip(items, images, strict=True):
            content = encode_image(to_image(image), compress_level=PNG_COMPRESSION_LEVEL)
            path = self.job.write_file(f"{subdirectory}/{item.name}", content)
            saved_images.append(read_image(path))
        return saved_images

    def _score_images(
        self,
        images: list[Image.Image],
        clean_images: list[Image.Image],
        batch: AttackBatch,
        statuses: list[AttackStatus],
    ) -> list[OutputResult]:
        """Classify the saved `images` in float32, and measure their distortion."""
        outputs = batch.model.predict(to_batch(images).to(batch.images.device))
        predictions = decode_predictions(self.dataset.model, outputs)
        is_successful = is_adversarial(batch.objective, outputs).tolist()
        is_correct_for_any_member = batch.is_correct(outputs).any(0).tolist()
        return [
            OutputResult(
                answer=predictions[index],
                keeps_label=is_correct_for_any_member[index],
                success=is_successful[index] and statuses[index] == "attacked",
                distortion=measure_distortion(image, clean_images[index], self.extra_metrics),
            )
            for index, image in enumerate(images)
        ]

    def _save_norm_map(
        self, item: DatasetItem, delta: Tensor, norm_indices: Tensor
    ) -> dict[str, float]:
        """Save a map of each pixel's norm, and measure each norm on its part of `delta`.

        Args:
            delta: `(3, H, W)` perturbation.
            norm_indices: `(3, H, W)` indices into `config.budgets`.
        """
        partial_deltas = split_delta(delta, norm_indices, self.config.budgets)
        self.job.write_file(f"norms/{item.name}", encode_image(draw_norm_map(partial_deltas)))
        return {
            norm: float(compute_norm(norm, partial_delta[None]))
            for norm, partial_delta in partial_deltas.items()
        }

    def _summarize_results(
        self, images: list[ImageResult], unreadable_files: list[UnreadableFile]
    ) -> AttackResult:
        """Compute the success rates over the attacked images, and the accuracies over all."""
        attacked_images = [image for image in images if image.status == "attacked"]
        unique_images = [image for image in images if image.status != "a copy of another"]
        correct_images = [image for image in unique_images if image.status != "already wrong"]
        robust_count = sum(image.outputs["adversarial"].keeps_label for image in correct_images)
        summaries = {
            name: OutputSummary.from_outputs([image.outputs[name] for image in attacked_images])
            for name in self.config.outputs
        }
        attack_notes = collect_attack_notes(
            self.config, images, unreadable_files, self.dataset.has_labels
        )
        return AttackResult(
            **summaries["adversarial"].model_dump(include=set(Rate.model_fields)),
            folder=self.job.directory,
            attack=self.config,
            target=self.dataset.target,
            models=self.dataset.model.names,
            prior=self.networks.prior_name if self.config.uses_prior else None,
            seed=self.dataset.seed,
            outputs=summaries,
            clean_accuracy=Rate.from_counts(len(correct_images), len(unique_images)),
            robust_accuracy=Rate.from_counts(robust_count, len(unique_images)),
            seconds_per_image=fmean([image.seconds for image in attacked_images] or [0]),
            notes=[*self.dataset.model.notes, *attack_notes],
            unreadable=unreadable_files,
            images=images,
        )
