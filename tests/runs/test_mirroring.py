"""Training views are mirrored only if that leaves the model's class unchanged."""

import torch
from PIL import Image
from torch import nn

import physpatch
from physpatch.config import TransformRanges
from physpatch.eot.backgrounds import Background
from physpatch.eot.pipeline import EOTPipeline
from physpatch.patch.config import ReplayConfig
from physpatch.patch.replay_buffer import ReplayBuffer
from physpatch.runs.clean_predictions import mark_mirrorable_photos, predict_clean_photos


class BrighterSideClassifier(nn.Module):
    """Class 0 if the left half is not clearly darker than the right half, and otherwise 1."""

    def forward(self, images):
        left, right = (half.mean((1, 2, 3)) for half in images.chunk(2, 3))
        return 10 * torch.stack([left + 0.1, right], 1)


def test_only_photo_with_unchanged_class_is_mirrored():
    symmetric_photo = Image.new("RGB", (32, 32), "gray")
    left_photo = symmetric_photo.copy()
    left_photo.paste("white", (0, 0, 16, 32))
    backgrounds = [Background("symmetric", symmetric_photo), Background("left", left_photo)]
    model = physpatch.load_model(BrighterSideClassifier(), input_size=32)
    clean = mark_mirrorable_photos(predict_clean_photos(backgrounds, model, 0, None), model)

    sampler = EOTPipeline(clean.backgrounds, TransformRanges()).sampler
    replay_buffer = ReplayBuffer(ReplayConfig(), sampler, frame_seed=None)
    views, _ = replay_buffer.sample_batches(50, range(1), torch.Generator().manual_seed(0))
    assert set(views.photo_index[views.is_mirrored].tolist()) == {0}
