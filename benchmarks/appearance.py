"""The similarity of a patch to its artwork, by scikit-image and by two independent networks."""

from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from skimage.color import deltaE_ciede2000, rgb2lab
from skimage.metrics import structural_similarity
from torch import nn
from torchvision.transforms.functional import normalize, to_tensor

SIMILARITY_PX = 64
SSIM_BORDER_PX = 3  # scikit-image excludes this border from its mean
NETWORK_INPUT_PX = 224
IMAGENET_STATISTICS = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
APPEARANCE_HEADER = ["SSIM", "5th percentile", "Colour error", "DINOv2 distance", "ViT's target"]


@dataclass(frozen=True)
class Similarity:
    ssim: float
    ssim_p5: float  # the 5th percentile of the SSIM map
    color_error: float  # the mean CIEDE2000


def measure_similarity(patch_path: Path, artwork_path: Path) -> Similarity:
    patch, artwork = (
        np.asarray(_read_image(path, SIMILARITY_PX)) for path in (patch_path, artwork_path)
    )
    ssim, ssim_map = structural_similarity(patch, artwork, channel_axis=2, full=True)
    interior = slice(SSIM_BORDER_PX, -SSIM_BORDER_PX)
    return Similarity(
        float(ssim),
        float(np.percentile(ssim_map.mean(2)[interior, interior], 5)),
        float(deltaE_ciede2000(rgb2lab(patch), rgb2lab(artwork)).mean()),
    )


@torch.no_grad()
def measure_dino_distance(patch_path: Path, artwork_path: Path) -> float:
    """Return the mean cosine distance between corresponding DINOv2 patch tokens."""
    images = [to_tensor(_read_image(path, NETWORK_INPUT_PX)) for path in (patch_path, artwork_path)]
    output = _load_dino()(normalize(torch.stack(images), *IMAGENET_STATISTICS))
    patch_tokens, artwork_tokens = output.last_hidden_state[:, 1:]
    return float(1 - torch.cosine_similarity(patch_tokens, artwork_tokens, -1).mean())


@torch.no_grad()
def measure_target_probability(patch_path: Path, target: int) -> float:
    """Return the probability that a ViT gives `target` on the patch alone."""
    image = to_tensor(_read_image(patch_path, NETWORK_INPUT_PX))
    return float(_load_vit()(2 * image[None] - 1).logits.softmax(1)[0, target])


def format_appearance(patch_path: Path, artwork_path: Path, target: int | None) -> list[str]:
    """Return the cells under `APPEARANCE_HEADER`."""
    ssim, ssim_p5, color_error = astuple(measure_similarity(patch_path, artwork_path))
    return [
        f"{ssim:.2f}",
        f"{ssim_p5:.2f}",
        f"{color_error:.1f}",
        f"{measure_dino_distance(patch_path, artwork_path):.3f}",
        "-" if target is None else f"{measure_target_probability(patch_path, target):.1%}",
    ]


def _read_image(path: Path, side_px: int) -> Image.Image:
    return Image.open(path).convert("RGB").resize((side_px, side_px), Image.Resampling.LANCZOS)


@cache
def _load_dino() -> nn.Module:
    from transformers import AutoModel

    return AutoModel.from_pretrained("facebook/dinov2-small").eval()


@cache
def _load_vit() -> nn.Module:
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224").eval()
