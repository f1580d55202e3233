"""Datasets of noisy images whose class is their brightest channel, and a trainable classifier.

The tests also load this file as `--model FILE:create_network`, so it imports no test module.
"""

import numpy as np
import torch
from PIL import Image
from torch import nn

NETWORK_MODEL = f"{__file__}:create_network"
CLASS_NAMES = ["red", "green", "blue"]
SIDE_PX = 32


def make_class_image(label, seed, contrast=6):
    """Return a grey image with blocky noise, and `contrast` more levels in channel `label`."""
    noise = np.random.default_rng([label, seed]).integers(-30, 30, (8, 8, 1))
    pixels = 120 + noise + contrast * np.eye(3)[label]
    return Image.fromarray(pixels.astype(np.uint8)).resize((SIDE_PX, SIDE_PX), Image.NEAREST)


def write_dataset(directory, seeds, labels=(0, 1, 2), contrast=6):
    """Write a class directory with an image for each seed, for each of `labels`."""
    for label in labels:
        (directory / CLASS_NAMES[label]).mkdir(parents=True)
        for seed in seeds:
            image = make_class_image(label, seed, contrast)
            image.save(directory / CLASS_NAMES[label] / f"{seed}.png")
    return directory


def create_network():
    """Return a small network with a batch norm, which starts as the mean-colour classifier."""
    generator = torch.Generator().manual_seed(0)
    convolution, head = nn.Conv2d(3, 12, 1), nn.Linear(12, 3)
    with torch.no_grad():
        convolution.weight[:] = torch.randn(12, 3, 1, 1, generator=generator)
        convolution.weight[:3, :, 0, 0] = 0.1 * (3 * torch.eye(3) - 1)
        convolution.bias.zero_()
        head.weight[:] = 100 * torch.eye(3, 12)
        head.bias.zero_()
    layers = convolution, nn.BatchNorm2d(12), nn.Softsign(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, head).eval()
