"""A patch problem with a closed-form solution, which renders nothing and runs no network."""

import torch
from PIL import Image

from physpatch.config import TransformRanges
from physpatch.eot.backgrounds import Background
from physpatch.eot.pipeline import EOTPipeline, ViewBatch
from physpatch.objectives.classification import Misclassification


class ThresholdProblem:
    """The attack succeeds in a view if the patch's mean exceeds the view's scale.

    The scale is uniform from 0.2 to 0.3, so a success rate of 95% requires a mean of 0.295. The
    artwork is black, the distance is the mean square, and the SSIM is 1 minus the distance.

    Attributes:
        evaluated_view_counts: The number of views in each call of `compute_margins`.
    """

    prior = None
    device = torch.device("cpu")
    uses_roi = False
    objective = Misclassification(label=0, target=1)

    def __init__(self):
        self.reference = torch.zeros(1, 3, 12, 12)
        self.mask = torch.ones(1, 1, 12, 12)
        self.eot = EOTPipeline(
            [Background("photo.png", Image.new("RGB", (8, 8)))], TransformRanges()
        )
        self.evaluated_view_counts = []

    def prepare_batch(self, views):
        return ViewBatch(views, {}, self.eot.locate_objects(views))

    def forward(self, patch, batch, gradient_mode="fast", *, use_roi=False):
        margins = 50 * (patch.mean() - batch.params.scale)
        return [torch.stack([torch.zeros_like(margins), margins], 1)]

    def compute_custom_loss(self, patch):
        return 0

    def require_finite(self, measurements):
        assert measurements.isfinite().all()

    def compute_margins(self, patch, views):
        self.evaluated_view_counts.append(len(views))
        (logits,) = self.forward(patch, self.prepare_batch(views))
        return logits[:, 1]

    def compute_distance(self, patch):
        return patch.square().mean()

    def estimate_ssim(self, patch, limits_worst_region):
        return 1 - self.compute_distance(patch)

    def measure_saved_ssim(self, patch, limits_worst_region):
        return float(self.estimate_ssim(patch, limits_worst_region))

    def upscale_patch(self, patch):
        return patch
