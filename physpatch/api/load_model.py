"""The `load_model` function, which loads a model for reuse across calls."""

from typing import Unpack

from physpatch.models.ensemble import Ensemble
from physpatch.models.loading import ModelArgument, ModelOptions, load_ensemble


def load_model(model: ModelArgument | None = None, /, **options: Unpack[ModelOptions]) -> Ensemble:
    """Load a model once, to pass to other functions as `model`.

    Every function that runs a model also accepts these keywords directly.

    Args:
        model: A timm name, a Hugging Face id, a directory, "file.py:function" or a module. It may
            also be an ONNX, .pt2 or TorchScript file, or with `weights` an architecture name. A
            list is an ensemble. The default is ResNet-50.
        weights: A .pth, .ckpt or .safetensors file.
        normalize: The input normalisation: "imagenet", "none", "0-255" or "M M M / S S S".
        bgr: Whether the network expects BGR channel order.
        input_size: The input's side length in pixels, or its height and width. For a detector
            that preserves the aspect ratio, it is the short side.
        classes: The class names, or a file that contains them. For CLIP they are the prompts.
        multi_label: Whether each output is an independent binary label.
        surrogate: A model that provides the gradients. All predictions still come from `model`.
        defence: An input transformation: "jpeg", "lgs", "sdedit", or a module or
            "file.py:function" that maps images to images. Attacks adapt to it.
        threshold: The minimum confidence of a detection. The default is that of the detector's
            runtime.
        nms_iou: The IoU threshold of non-maximum suppression, with the same default.
        resize: How the deployed system resizes a photo: "crop", "stretch" or "pad".
        crop_pct: The crop size divided by the resize size, as in timm: 0.875 for 256 and 224.
        interpolation: The resize filter: "bilinear" or "bicubic".
        device: A torch device such as "cpu" or "cuda". The default is the fastest available.

    Example:
        >>> model = physpatch.load_model("resnet18.a1_in1k")
        >>> physpatch.evaluate("shots", label="coffee mug", model=model)
    """
    return load_ensemble(**ModelOptions(model=model) | options)
