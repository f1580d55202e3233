"""Batched inference on real photos and video frames."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from physpatch.config import Region
from physpatch.device import get_inference_batch_size
from physpatch.eot.backgrounds import compute_stored_short_side
from physpatch.evaluation.localization import SEARCH_SIDE_PX
from physpatch.evaluation.measurement import Observation, PatchMeasurer
from physpatch.evaluation.simulation import compute_simulated_margin
from physpatch.imaging.conversion import composite_on_white, downscale_image, encode_image
from physpatch.imaging.hashing import compute_thumbnail_hash
from physpatch.io.images import read_image, read_image_size
from physpatch.io.photos import map_in_threads
from physpatch.io.sources import ImageSource, is_video, make_unique_names
from physpatch.io.video import iter_sampled_frames
from physpatch.models.base import ModelInputs
from physpatch.models.ensemble import Ensemble
from physpatch.models.preprocessing import Preprocessing, Size
from physpatch.objectives.base import UNKNOWN_LABEL, Objective, compute_margins, is_adversarial
from physpatch.objectives.decoders import get_decoder
from physpatch.objectives.predictions import decode_detections, get_top_predictions
from physpatch.objectives.registry import create_task_objective
from physpatch.progress import create_progress_bar
from physpatch.reporting.images import draw_detections
from physpatch.schemas.evaluations import ModelResult, PhotoResult
from physpatch.schemas.records import Detection

TOP_K = 3
# A photo with a margin or a top-2 gap below this many logits is decoded again at full resolution.
# Decoding at a reduced resolution changes a margin by far less.
BORDERLINE_MARGIN = 0.4
# A photo shows the object if the label is among this many top classes, or in the top tenth.
MIN_PLAUSIBLE_RANKS = 5
PLAUSIBLE_RANK_DIVISOR = 10

MIN_LOCALIZATION_SIDE_PX = 3 * SEARCH_SIDE_PX // 4
PREVIEW_SIDE_PX = 256
FINE_HASH_SIDE_PX = 64
PREVIEW_JPEG_QUALITY = 85
PATCH_JPEG_QUALITY = 90
OUTLINE_COLOR = "#00ff66"


@dataclass(frozen=True)
class _PreparedPhoto:
    """A photo or video frame after the work that needs no model."""

    source: ImageSource
    frame_index: int | None
    full_size: Size
    is_downscaled: bool  # Whether it was decoded below `full_size`.
    input_images: dict[Preprocessing, Image.Image]
    coarse_hash: str
    fine_hash: str
    observation: Observation | None
    object_box: Region | None
    outlined_jpeg: bytes | None
    simulation_background: Image.Image | None  # To save memory, it is None without `observation`.


@dataclass(frozen=True)
class _Inference:
    """The ensemble's decoded outputs for one photo."""

    margins: Tensor  # (models,)
    confidences: Tensor  # (models, classes)
    detections: list[list[Detection] | None]  # For each model, or None for a classifier.
    is_misclassified: bool  # Whether the untargeted objective is met.

    @property
    def is_borderline(self) -> bool:
        top_2_gaps = -self.confidences.topk(2).values.log().diff()[:, 0]
        return bool(torch.cat([self.margins.abs(), top_2_gaps]).min() < BORDERLINE_MARGIN)


def score_photos(
    sources: Sequence[ImageSource],
    model: Ensemble,
    objective: Objective[Any],
    measurer: PatchMeasurer | None = None,
) -> list[PhotoResult]:
    """Return a result for each photo, followed by one for each sampled video frame.

    Args:
        sources: Photos and videos.
        model: The models to attack. An attack must succeed against all of them.
        objective: The attack's objective.
        measurer: If given, the patch is also located, measured and simulated in each photo.
    """
    names = dict(zip(sources, make_unique_names(sources), strict=True))
    photos = _PhotoLoader(model.preprocessings, measurer).iter_photos(sources)
    results: list[PhotoResult] = []
    with create_progress_bar() as progress:
        task_id = progress.add_task("Scoring", total=len(sources))
        while batch := list(islice(photos, get_inference_batch_size(model.device))):
            inputs = _collate_inputs(batch)
            if not results:
                model.validate_outputs(inputs)
            inferences = _run_inference(inputs, batch, model, objective)
            for photo, inference in zip(batch, inferences, strict=True):
                if photo.is_downscaled and inference.is_borderline:
                    inference = _run_full_resolution_inference(photo, model, objective)
                name = names[photo.source]
                results.append(_build_result(name, photo, inference, model, objective, measurer))
                if not photo.frame_index:  # A video counts once, at frame 0.
                    progress.advance(task_id)
    return results


class _PhotoLoader:
    """Decode, preprocess and measure photos in worker threads."""

    def __init__(
        self, preprocessings: Sequence[Preprocessing], measurer: PatchMeasurer | None
    ) -> None:
        self._preprocessings = preprocessings
        self._measurer = measurer
        self._min_side_px = max(
            compute_stored_short_side(preprocessings),
            2 * PREVIEW_SIDE_PX,
            MIN_LOCALIZATION_SIDE_PX if measurer else 0,
        )
        self._requires_full_resolution = any(
            preprocessing.requires_full_resolution for preprocessing in preprocessings
        )

    def iter_photos(self, sources: Sequence[ImageSource]) -> Iterator[_PreparedPhoto]:
        return map_in_threads(lambda task: task(), self._iter_tasks(sources))

    def _iter_tasks(self, sources: Sequence[ImageSource]) -> Iterator[Callable[[], _PreparedPhoto]]:
        """Yield one task for each photo and frame. Videos are decoded in the calling thread."""
        for source in sources:
            if not is_video(source):
                yield partial(self._load_photo, source)
        for video in filter(is_video, sources):
            for frame_index, frame in iter_sampled_frames(video):
                yield partial(self._prepare_photo, video, frame_index, frame, frame.size)

    def _load_photo(self, source: ImageSource) -> _PreparedPhoto:
        min_side_px = None if self._requires_full_resolution else self._min_side_px
        photo = composite_on_white(read_image(source, min_side_px=min_side_px))
        return self._prepare_photo(source, None, photo, read_image_size(source))

    def _prepare_photo(
        self, source: ImageSource, frame_index: int | None, photo: Image.Image, full_size: Size
    ) -> _PreparedPhoto:
        input_images = {
            preprocessing: preprocessing.transform_image(photo, full_size=full_size)
            for preprocessing in self._preprocessings
        }
        preview = downscale_image(photo, PREVIEW_SIDE_PX)
        observation = object_box = outlined_jpeg = simulation_background = None
        if self._measurer:
            observation = self._measurer.measure_photo(photo, full_size)
            object_box = self._measurer.estimate_object_box(observation, full_size)
            outlined = _draw_outline(preview, observation) if observation else preview
            outlined_jpeg = encode_image(outlined, "JPEG", quality=PREVIEW_JPEG_QUALITY)
        if observation:
            simulation_background = photo
            if self._requires_full_resolution:
                simulation_background = downscale_image(photo, self._min_side_px)
        return _PreparedPhoto(
            source=source,
            frame_index=frame_index,
            full_size=full_size,
            is_downscaled=photo.size != full_size,
            input_images=input_images,
            coarse_hash=compute_thumbnail_hash(preview),
            fine_hash=compute_thumbnail_hash(preview, FINE_HASH_SIDE_PX),
            observation=observation,
            object_box=object_box,
            outlined_jpeg=outlined_jpeg,
            simulation_background=simulation_background,
        )


def _draw_outline(image: Image.Image, observation: Observation) -> Image.Image:
    outlined = image.copy()
    vertices = np.ravel(observation.outline * image.size - 0.5).tolist()
    ImageDraw.Draw(outlined).polygon(vertices, outline=OUTLINE_COLOR, width=2)
    return outlined


def _collate_inputs(photos: Sequence[_PreparedPhoto]) -> ModelInputs:
    return {
        preprocessing: preprocessing.to_batch(
            [photo.input_images[preprocessing] for photo in photos]
        )
        for preprocessing in photos[0].input_images
    }


def _run_inference(
    inputs: ModelInputs,
    photos: Sequence[_PreparedPhoto],
    model: Ensemble,
    objective: Objective[Any],
) -> list[_Inference]:
    """Predict a batch and decode it. `photos` supplies the object box for each of `inputs`."""
    outputs = model.predict(inputs)
    object_boxes = torch.tensor([photo.object_box or (torch.nan,) * 4 for photo in photos])
    margins = compute_margins(objective.with_object_boxes(object_boxes), outputs)
    # If the label is unknown, only the target is known to be an error.
    label = int(objective.label)
    is_label_known = label != UNKNOWN_LABEL
    untargeted_objective = create_task_objective(model.task, label) if is_label_known else objective
    is_misclassified = is_adversarial(untargeted_objective.with_object_boxes(object_boxes), outputs)
    decoder = get_decoder(model.task)
    confidences = torch.stack([decoder.compute_confidences(output) for output in outputs], 1)
    model_detections = [decode_detections(model, output) for output in outputs]
    return [
        _Inference(
            margins=margins[:, index],
            confidences=confidences[index],
            detections=[batch[index] if batch else None for batch in model_detections],
            is_misclassified=bool(is_misclassified[index]),
        )
        for index in range(len(photos))
    ]


def _run_full_resolution_inference(
    photo: _PreparedPhoto, model: Ensemble, objective: Objective[Any]
) -> _Inference:
    image = composite_on_white(read_image(photo.source))
    return _run_inference(model.preprocess([image]), [photo], model, objective)[0]


def _build_result(
    name: str,
    photo: _PreparedPhoto,
    inference: _Inference,
    model: Ensemble,
    objective: Objective[Any],
    measurer: PatchMeasurer | None,
) -> PhotoResult:
    label = int(objective.label)
    observation = photo.observation
    model_results = _build_model_results(inference, model, photo.full_size)
    model_input = draw_detections(
        photo.input_images[model.preprocessing], inference.detections[0] or [], label
    )
    simulated_margin = patch_jpeg = None
    if measurer and observation and photo.simulation_background:
        simulated_margin = compute_simulated_margin(
            photo.simulation_background, observation, measurer, model, objective
        )
        patch_jpeg = encode_image(observation.rectified_patch, "JPEG", quality=PATCH_JPEG_QUALITY)
    return PhotoResult(
        file=name,
        frame=photo.frame_index,
        success=all(result.success for result in model_results),
        is_wrong=inference.is_misclassified,
        margin=float(inference.margins.min()),
        simulated_margin=simulated_margin,
        verdicts=model_results,
        sticker=observation.measurement if observation else None,
        shows_object=label == UNKNOWN_LABEL or _is_plausible_label(inference.confidences, label),
        coarse_hash=photo.coarse_hash,
        fine_hash=photo.fine_hash,
        input_jpeg=encode_image(model_input, "JPEG", quality=PREVIEW_JPEG_QUALITY),
        outline_jpeg=photo.outlined_jpeg,
        patch_jpeg=patch_jpeg,
    )


def _build_model_results(
    inference: _Inference, model: Ensemble, full_size: Size
) -> list[ModelResult]:
    results = []
    for index, model_name in enumerate(model.names):
        detections = inference.detections[index]
        if detections is not None:
            detections = [detection.scale_to_pixels(full_size) for detection in detections]
        results.append(
            ModelResult(
                model=model_name,
                top=get_top_predictions(inference.confidences[index], model.classes, TOP_K),
                success=bool(inference.margins[index] > 0),
                boxes=detections,
            )
        )
    return results


def _is_plausible_label(confidences: Tensor, label: int) -> bool:
    """Return whether any model ranks `label` highly, given `(models, classes)` confidences."""
    ranks = (confidences > confidences[:, label, None]).sum(1)
    rank_limit = max(MIN_PLAUSIBLE_RANKS, confidences.shape[1] / PLAUSIBLE_RANK_DIVISOR)
    return bool((ranks < rank_limit).any())
