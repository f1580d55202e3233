"""transformers models by hub id or directory: classifiers, zero-shot models and detectors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from physpatch.errors import UserError, format_option
from physpatch.io.hub import get_source_kind, load_cache_first, read_model_config
from physpatch.models.base import ModelSpec
from physpatch.models.classes import ClassNames
from physpatch.models.detectors.transformers import DetrDetector, infer_preprocessing
from physpatch.models.loaders.options import LoadOptions
from physpatch.models.preprocessing import InputAdapter
from physpatch.models.processors import from_image_processor

# This is the default of transformers' object-detection pipeline.
PIPELINE_THRESHOLD = 0.5


def resolve_spec(name: str, options: LoadOptions) -> ModelSpec | None:
    """Return the spec of a transformers model, or None if `name` has no `config.json`."""
    config = read_model_config(name)
    if not config:
        return None
    from transformers import AutoConfig, AutoImageProcessor

    processor = _load_component(name, AutoImageProcessor)
    id2label = _load_component(name, AutoConfig).id2label
    classes = ClassNames(tuple(id2label[index] for index in range(len(id2label))))
    architectures = str(config.get("architectures"))
    if "ForObjectDetection" in architectures:
        return _build_detector_spec(name, processor, classes, options)
    is_zero_shot = "text_config" in config and "ForImageClassification" not in architectures
    return _build_classifier_spec(name, processor, classes, options, is_zero_shot=is_zero_shot)


def _build_classifier_spec(
    name: str, processor: Any, classes: ClassNames, options: LoadOptions, *, is_zero_shot: bool
) -> ModelSpec:
    from transformers import AutoModelForImageClassification

    inferred = from_image_processor(processor)
    if inferred is None:
        raise UserError(
            f"The image processor of {format_option('model', name)} does more than resize, crop "
            "and normalise.\n"
            "Wrap the model in a module that preprocesses in PyTorch, and pass that as "
            "file.py:function."
        )
    preprocessing, default_normalization = inferred
    normalization = options.override_normalization(default_normalization)
    load_network: Callable[[], nn.Module]
    if is_zero_shot:
        if options.classes is None:
            raise UserError(
                f"{format_option('model', name)} is a zero-shot model, which has no classes.\n"
                f"Set {format_option('classes')} to one text prompt per class."
            )
        classes = options.classes
        load_network = partial(_ZeroShotClassifier, name, classes)
    else:
        load_network = partial(_load_trained_network, name, AutoModelForImageClassification)

    def build_network() -> nn.Module:
        return InputAdapter(load_network(), normalization)

    return ModelSpec(
        name=name,
        kind=get_source_kind(name),
        preprocessing=preprocessing.with_size(options.input_size),
        classes=classes,
        build_network=build_network,
        statistics=options.statistics,
    )


def _build_detector_spec(
    name: str, processor: Any, classes: ClassNames, options: LoadOptions
) -> ModelSpec:
    from transformers import AutoModelForObjectDetection

    inferred = infer_preprocessing(processor, options.input_size)
    if inferred is None:
        raise UserError(
            f"The image processor of {format_option('model', name)} does more than resize, "
            "normalise and pad.\n"
            "Export the model to ONNX with YOLO's output layout, and pass that file."
        )
    preprocessing, default_normalization = inferred
    normalization = options.override_normalization(default_normalization)
    threshold = options.threshold or PIPELINE_THRESHOLD

    def build_network() -> nn.Module:
        network = _load_trained_network(name, AutoModelForObjectDetection)
        return DetrDetector(network, processor, normalization, threshold, preprocessing.padded_size)

    return ModelSpec(
        name=name,
        kind=get_source_kind(name),
        preprocessing=preprocessing,
        classes=classes,
        build_network=build_network,
        statistics=options.statistics,
        task="detect",
        threshold=threshold,
    )


def _load_component(name: str, auto_class: Any, **options: bool) -> Any:
    """Call `auto_class.from_pretrained`, without running code from the repository."""
    return load_cache_first(auto_class.from_pretrained, name, trust_remote_code=False, **options)


def _load_trained_network(name: str, auto_class: Any) -> Any:
    network, loading_info = _load_component(name, auto_class, output_loading_info=True)
    # transformers initialises missing weights randomly instead of raising an error.
    if missing_keys := loading_info["missing_keys"]:
        raise UserError(
            f"{format_option('model', name)} has no trained classifier or detector head: its "
            f"checkpoint lacks {min(missing_keys)}.\n"
            "Use a model that was trained for image classification or object detection."
        )
    return network


class _ZeroShotClassifier(nn.Module):
    """A CLIP-style image encoder, with the scaled text embeddings of `classes` as a linear head."""

    text_embeddings: Tensor

    def __init__(self, name: str, classes: ClassNames) -> None:
        from transformers import AutoModelForZeroShotImageClassification, AutoTokenizer

        super().__init__()
        self.clip = _load_trained_network(name, AutoModelForZeroShotImageClassification)
        self.clip.requires_grad_(False)
        # SigLIP was trained on texts that are padded to a fixed length.
        padding = "max_length" if "siglip" in self.clip.config.model_type else True
        tokenizer = _load_component(name, AutoTokenizer)
        tokens = tokenizer(
            list(classes.descriptions), padding=padding, truncation=True, return_tensors="pt"
        )
        text_embeddings = F.normalize(self.clip.get_text_features(**tokens).pooler_output)
        self.register_buffer("text_embeddings", text_embeddings * self.clip.logit_scale.exp())
        del self.clip.text_model

    def forward(self, images: Tensor) -> Tensor:
        image_embeddings = F.normalize(self.clip.get_image_features(images).pooler_output)
        logits = F.linear(image_embeddings, self.text_embeddings)
        return logits + getattr(self.clip, "logit_bias", 0)
