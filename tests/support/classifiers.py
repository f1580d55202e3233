"""Classifiers with known outputs, and helpers that run a single model."""

import torch
from PIL import Image
from skimage import data
from torch import nn

import physpatch
from physpatch.imaging.conversion import to_tensor

COFFEE_PHOTO = Image.fromarray(data.coffee())


class FunctionModule(nn.Module):
    """Wraps a function of CPU images as a module."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images.cpu())


class BatchNormClassifier(nn.Module):
    """A seeded network for 8 x 8 images, with one convolution and one batch norm.

    Args:
        variant: "reuses_conv_output" prevents batch-norm folding, and "uses_view" prevents the
            channels-last layout.
    """

    def __init__(self, variant="standard"):
        super().__init__()
        torch.manual_seed(0)
        self.variant = variant
        self.conv = nn.Conv2d(3, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.head = nn.Linear(144, 3)
        self.norm.running_mean.normal_()

    def forward(self, images):
        conv_output = self.conv(images)
        features = self.norm(conv_output)
        if self.variant == "reuses_conv_output":
            features = features + conv_output
        if self.variant == "uses_view":
            return self.head(features.view(-1, 144))
        return self.head(features.flatten(1))


def compute_color_logits(images):
    """Return one logit per colour channel, which increases by 1 for every five 8-bit levels."""
    return 51 * images.mean((2, 3))


def load_single_model(model, **options):
    """Return the only member of the ensemble that `load_model` creates on the CPU."""
    return physpatch.load_model(model, device="cpu", **options).members[0]


def predict_logits(classifier, photo):
    """Return the `(1, classes)` logits of a PIL photo, after the classifier's preprocessing."""
    return classifier.predict(to_tensor(classifier.preprocessing.transform_image(photo)))
