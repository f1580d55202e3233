"""The plausibility check of a detector's boxes."""

import pytest
import torch

from physpatch import UserError
from physpatch.models.detectors.detections import require_plausible_boxes


@pytest.mark.parametrize(
    ("invalid_box", "fault"),
    [((0.6, 0.6, 0.4, 0.9), "inverted"), ((3, 3, 4, 4), "outside"), ((-4, 0, 5, 1), "as large")],
)
def test_boxes_are_rejected_only_if_the_majority_is_implausible(invalid_box, fault):
    boxes = torch.tensor([(0.5, 0.5, 0.505, 0.505), invalid_box, invalid_box])
    input_sizes = torch.full((3, 2), 640)
    require_plausible_boxes("model", boxes[:2], input_sizes[:2])
    with pytest.raises(UserError, match=f"2 of 3 boxes.*{fault}"):
        require_plausible_boxes("model", boxes, input_sizes)
