"""A classifier with closed-form logits: it predicts the channel with the highest mean.

The tests also load this file as `--model FILE:load_model`, so it imports no test module.
"""

from torch import nn

TOY_MODEL = f"{__file__}:load_model"
TOY_OPTIONS = {"model": TOY_MODEL, "input_size": 32, "classes": ["red", "green", "blue"]}


class MeanColorClassifier(nn.Module):
    def forward(self, images):
        return 200 * images.mean((2, 3))


def load_model():
    return MeanColorClassifier()
