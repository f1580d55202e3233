"""A transformers detector, compared with the object-detection pipeline."""

import numpy as np
import pytest
import transformers
from PIL import Image
from skimage import data

import physpatch
from tests.support.detectors import (
    assert_fgsm_step_increases_margin,
    detect_objects,
    save_tiny_detr,
)

PHOTO = Image.fromarray(data.coffee())
THRESHOLD = 0.01


@pytest.mark.parametrize("is_padded", [False, True])
def test_detr_matches_pipeline_boxes_and_has_gradient(tmp_path, is_padded):
    save_tiny_detr(tmp_path)
    if is_padded:
        input_size = None
        size_config = {"max_height": 96, "max_width": 96}
        processor = transformers.DetrImageProcessor(
            size=size_config, do_pad=True, pad_size={"height": 96, "width": 96}
        )
    else:
        input_size = 80
        size_config = {"shortest_edge": 80, "longest_edge": 1333}
        processor = transformers.DetrImageProcessor()
    processor.save_pretrained(tmp_path)
    pipeline = transformers.pipeline("object-detection", str(tmp_path))
    pipeline.image_processor.size = transformers.DetrImageProcessor(size=size_config).size
    expected = sorted(pipeline(PHOTO, threshold=THRESHOLD), key=lambda entry: -entry["score"])
    expected_boxes = np.array([list(entry["box"].values()) for entry in expected])

    model = physpatch.load_model(tmp_path, threshold=THRESHOLD, input_size=input_size)
    actual = detect_objects(PHOTO, model=model)
    assert actual[:, 4].tolist() == pytest.approx([entry["score"] for entry in expected], abs=2e-4)
    assert actual[:, :4].numpy() == pytest.approx(expected_boxes, abs=1.01)
    assert_fgsm_step_increases_margin(model, PHOTO)
