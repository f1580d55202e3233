"""Detectors take batches, and their gradient passes make no transfer on a second device."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn

import physpatch
from physpatch.imaging.conversion import to_batch
from tests.support import detectors, exports
from tests.support.detectors import reinitialize_weights, save_tiny_detr
from tests.support.device_passes import (
    assert_device_matches_cpu,
    assert_outputs_match_cpu,
    count_gradient_operators,
)
from tests.support.exports import DetectionHead, PostprocessedHead, create_photo, export_onnx
from tests.support.simulated_device import DEVICE

PHOTOS = [create_photo(color=(26, 230 - 20 * index, 26)).reduce(2) for index in range(8)]
EXPORT_IMAGES = to_batch(PHOTOS)
NOISE_IMAGES = torch.rand(8, 3, 48, 64, generator=torch.Generator().manual_seed(0))


class ReshapingHead(nn.Module):
    """Like YOLO's head, it reshapes and slices with constants that assume a batch size of 1."""

    def __init__(self):
        super().__init__()
        self.head = DetectionHead()

    def forward(self, images):
        logits = torch.cat([layer(images).view(1, 3, -1) for layer in self.head.convolutions], 2)
        first_rows, _ = logits.chunk(2, 1)
        return torch.cat([self.head.boxes + 0 * first_rows[:, :1], logits.sigmoid()], 1)


@pytest.fixture(scope="module")
def export_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("exports")
    networks = {
        "reshaping": ReshapingHead,
        "yolox": partial(PostprocessedHead, exports.encode_yolox),
        "yolov5-lite": partial(PostprocessedHead, exports.encode_yolov5_lite),
        "nms": partial(PostprocessedHead, exports.apply_nms),
    }
    return {
        name: export_onnx(build_network(), directory / f"{name}.onnx", exports.build_metadata())
        for name, build_network in networks.items()
    }


def test_export_with_batch_size_1_takes_batches_without_transfers(device_counts, export_files):
    assert_device_matches_cpu(device_counts, {"model": export_files["reshaping"]}, EXPORT_IMAGES)


@pytest.mark.parametrize("layout", ["yolox", "yolov5-lite", "nms"])
def test_export_that_rejects_batches_makes_no_transfers(device_counts, export_files, layout):
    model = assert_outputs_match_cpu({"model": export_files[layout]}, EXPORT_IMAGES[:2])
    assert count_gradient_operators(device_counts, model, EXPORT_IMAGES[:2].to(DEVICE))


def test_detr_matches_cpu_without_transfers(device_counts, tmp_path):
    save_tiny_detr(tmp_path)
    transformers.DetrImageProcessor().save_pretrained(tmp_path)
    options = {"model": tmp_path, "threshold": 0.01, "input_size": 48}
    assert_device_matches_cpu(device_counts, options, NOISE_IMAGES)


@pytest.mark.parametrize("family", ["retinanet", "fcos"])
def test_one_stage_detector_matches_cpu_without_transfers(device_counts, family):
    torch.manual_seed(0)
    network = reinitialize_weights(getattr(detectors, f"build_{family}")())
    assert_device_matches_cpu(device_counts, {"model": network}, NOISE_IMAGES)


def test_faster_rcnn_matches_cpu(device_counts):
    torch.manual_seed(0)
    network = reinitialize_weights(detectors.build_faster_rcnn())
    assert_outputs_match_cpu({"model": network}, NOISE_IMAGES[:2])


def test_images_of_different_sizes_keep_their_order():
    torch.manual_seed(0)
    network = reinitialize_weights(detectors.build_faster_rcnn())
    (model,) = physpatch.load_model(network, device="cpu").members
    images = [NOISE_IMAGES[0], NOISE_IMAGES[1], NOISE_IMAGES[2].mT, NOISE_IMAGES[3]]
    for image, actual in zip(images, model.predict(images), strict=True):
        (expected,) = model.predict([image])
        torch.testing.assert_close(actual.detections, expected.detections, atol=1e-4, rtol=0)
