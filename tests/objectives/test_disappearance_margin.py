"""The sign of the disappearance margin for a detector's reported boxes."""

import pytest
import torch

from physpatch.models.detectors.detections import Detections
from physpatch.objectives.detection import Disappearance


@pytest.mark.parametrize(
    ("reported_boxes", "target", "is_adversarial"),
    [
        pytest.param([], None, True, id="no box"),
        pytest.param([(0.6, 0.6, 0.9, 0.9, 0)], None, True, id="second instance"),
        pytest.param([(0.45, 0.45, 0.9, 0.9, 0)], None, False, id="shifted box"),
        pytest.param([(0.1, 0.1, 0.15, 0.15, 0)], None, False, id="partial box"),
        pytest.param([(0.1, 0.1, 0.5, 0.5, 1)], 1, True, id="target covers object"),
        pytest.param([(0.2, 0.2, 0.3, 0.3, 1)], 1, False, id="target covers only patch"),
        pytest.param(
            [(0.1, 0.1, 0.5, 0.5, 1), (0.1, 0.1, 0.5, 0.5, 0)], 1, False, id="target and label"
        ),
    ],
)
def test_margin_sign_depends_only_on_reported_boxes(reported_boxes, target, is_adversarial):
    object_boxes = torch.tensor([[0.1, 0.1, 0.5, 0.5]])
    rows = [(*box, 0.9, label) for *box, label in reported_boxes]
    output = Detections(
        boxes=object_boxes,
        logits=torch.tensor([[0.3, -0.2]]),
        threshold=0,
        detections=torch.tensor(rows).view(-1, 6),
    )
    objective = Disappearance(0, target).with_object_boxes(object_boxes)
    assert bool(objective.compute_margin([output]) > 0) == is_adversarial


def test_each_image_uses_its_own_label_box_and_candidate_count():
    boxes = torch.tensor([[0.1, 0.1, 0.4, 0.4], [0.6, 0.6, 0.9, 0.9]])
    logits = torch.tensor([[1.0, 2], [3, 4]])
    output = [Detections(boxes[:count], logits[:count], 0.5, None) for count in (2, 2, 1)]
    object_boxes = torch.stack([boxes[0], boxes[1], torch.full((4,), torch.nan)])
    objective = Disappearance(torch.tensor([0, 1, 1])).with_object_boxes(object_boxes)
    assert objective.compute_margin(output).tolist() == [-0.5, -3.5, -1.5]
