"""A detector with closed-form outputs: it finds red, green and blue squares."""

import torch
from torch import nn

from tests.support.exports import export_onnx
from tests.support.images import make_noisy_image

INPUT_SIZE = 64
WINDOW_SIZE = 32
WINDOW_STRIDE = 8
BACKGROUND_COLOR = (114, 114, 114)
APPLE_COLOR = (134, 110, 110)


class SlidingWindowDetector(nn.Module):
    """Scores each window by how far one channel's mean exceeds the others', in YOLO's layout."""

    def __init__(self, has_objectness):
        super().__init__()
        self.has_objectness = has_objectness
        self.convolution = nn.Conv2d(3, 3, WINDOW_SIZE, WINDOW_STRIDE)
        channel_contrast = torch.eye(3) * 1.5 - 0.5
        self.convolution.weight.data[:] = (40 * channel_contrast / WINDOW_SIZE**2)[..., None, None]
        self.convolution.bias.data.fill_(-3)
        centers = torch.arange(0, INPUT_SIZE - WINDOW_SIZE + 1, WINDOW_STRIDE) + WINDOW_SIZE / 2
        y, x = torch.meshgrid(centers, centers, indexing="ij")
        sides = torch.full_like(x, WINDOW_SIZE)
        self.register_buffer("boxes", torch.stack([x, y, sides, sides]).flatten(1)[None])

    def forward(self, images):
        scores = self.convolution(images).sigmoid().flatten(2)
        if self.has_objectness:
            objectness = 0.9 + 0 * scores[:, :1]
            return torch.cat([self.boxes, objectness, scores], 1).transpose(1, 2)
        return torch.cat([self.boxes, scores], 1)


def export_detector(directory, has_objectness=False):
    return export_onnx(
        SlidingWindowDetector(has_objectness),
        directory / "detector.onnx",
        metadata={"names": {0: "apple", 1: "lime", 2: "plum"}},
        example=torch.zeros(1, 3, INPUT_SIZE, INPUT_SIZE),
    )


def create_apple_photo(size=(128, 96), top_left=(0, 16), seed=0):
    photo = make_noisy_image(BACKGROUND_COLOR, size, seed)
    photo.paste(make_noisy_image(APPLE_COLOR, (64, 64), seed), top_left)
    return photo
