"""torchvision detectors, compared with the output of their own `forward`."""

import pytest
import torch
from PIL import Image
from skimage import data

import physpatch
from physpatch.imaging.conversion import to_tensor
from tests.support.detectors import (
    assert_fgsm_step_increases_margin,
    build_faster_rcnn,
    build_fcos,
    build_retinanet,
    detect_objects,
    reinitialize_weights,
)

PHOTO = Image.fromarray(data.coffee()).resize((144, 96))


@torch.no_grad()
def predict_reference(network):
    return network(to_tensor(PHOTO))[0]


@pytest.mark.parametrize("build_network", [build_faster_rcnn, build_retinanet, build_fcos])
def test_detector_matches_reference_boxes_and_has_gradient(build_network):
    torch.manual_seed(0)
    network = reinitialize_weights(build_network())
    reference = predict_reference(network)
    columns = (reference["boxes"], reference["scores"][:, None], reference["labels"][:, None])
    # This threshold lies between the fourth and the fifth score.
    model = physpatch.load_model(network, threshold=float(reference["scores"][3:5].mean()))
    expected = torch.cat(columns, 1)[:4]
    torch.testing.assert_close(detect_objects(PHOTO, model=model), expected, atol=0.02, rtol=0)
    assert model.preprocessing.get_input_size((400, 100)) == (160, 40)
    assert_fgsm_step_increases_margin(model, PHOTO)


def test_detector_uses_module_thresholds_and_does_not_modify_them():
    torch.manual_seed(0)
    network = reinitialize_weights(build_retinanet())
    network.nms_thresh = 0.3
    scores = predict_reference(network)["scores"]
    module_threshold = float(scores[3:5].mean())
    network.score_thresh = module_threshold

    confidences = detect_objects(PHOTO, model=network)[:, 4]
    assert confidences.tolist() == pytest.approx(scores[:4], abs=1e-3)
    assert len(detect_objects(PHOTO, model=network, threshold=float(scores[5:7].mean()))) == 6
    assert network.score_thresh == module_threshold
