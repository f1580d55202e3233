"""ONNX detectors are decoded as their reference runtimes decode them, or are rejected."""

import json
import logging
from functools import cache, partial

import pytest
import torch
from onnxruntime import quantization
from PIL import Image
from torch import nn

import physpatch
from physpatch import UserError
from physpatch.objectives.detection import Disappearance
from tests.support import exports
from tests.support.detectors import assert_fgsm_step_increases_margin
from tests.support.exports import (
    CLASS_NAMES,
    EXPECTED_BOX,
    CalibrationReader,
    DetectionHead,
    PostprocessedHead,
    build_metadata,
    compute_expected_confidence,
    create_photo,
    export_onnx,
)
from tests.support.images import make_noisy_image
from tests.support.paths import REPOSITORY_ROOT
from tests.support.plots import disable_run_plots

SHARED_DATA_DIRECTORY = REPOSITORY_ROOT.parent / "shared/data"
BACKGROUND_COLOR = (114, 114, 114)


def make_sparse_end_to_end_head(class_count=3, row_count=300):
    """Return an end-to-end detector whose graph has no dense table of boxes and scores."""
    select_rows = partial(exports.select_top_rows, row_count=row_count, has_dense_table=False)
    return PostprocessedHead(select_rows, class_count=class_count, box_format="xyxy")


# Each value is a function that builds the network, and the metadata of its export.
LAYOUTS = {
    "yolov8": (DetectionHead, build_metadata()),
    "no metadata": (DetectionHead, None),
    "one class": (partial(DetectionHead, 1), build_metadata(1)),
    "xyxy": (partial(DetectionHead, box_format="xyxy"), None),
    "segment": (partial(PostprocessedHead, exports.append_columns), build_metadata(3, "segment")),
    "pose": (partial(PostprocessedHead, exports.append_columns, class_count=1), None),
    "float16": (lambda: PostprocessedHead(exports.run_in_float16).half(), None),
    "yolox": (partial(PostprocessedHead, exports.encode_yolox), None),
    "decoded yolox": (partial(PostprocessedHead, exports.decode_yolox), None),
    "yolov5-lite": (partial(PostprocessedHead, exports.encode_yolov5_lite), None),
    "nms": (partial(PostprocessedHead, exports.apply_nms), build_metadata()),
    "end to end": (partial(PostprocessedHead, exports.select_top_rows, box_format="xyxy"), None),
    "end to end, 1 x 300": (partial(make_sparse_end_to_end_head, 1, 300), build_metadata(1)),
    "end to end, 2 x 320": (partial(make_sparse_end_to_end_head, 2, 320), build_metadata(2)),
}


class DynamicSizeHead(nn.Module):
    """Accepts any input size. Each box covers the whole input, which reveals the padded size."""

    def __init__(self):
        super().__init__()
        self.convolution = DetectionHead(1).convolutions[-1]

    def forward(self, images):
        scores = self.convolution(images).sigmoid().flatten(2)
        ones = torch.ones_like(images[:, :1])
        width = ones[:, :, :1].sum(3)
        height = ones[..., :1].sum(2)
        boxes = torch.cat([width / 2, height / 2, width, height], 1)
        return torch.cat([boxes + 0 * scores, scores], 1)


@pytest.fixture(scope="module")
def export_layout(tmp_path_factory):
    """A function that exports each of `LAYOUTS` once. Tests must not modify the files."""

    @cache
    def export_cached_layout(layout):
        build_network, metadata = LAYOUTS[layout]
        file = tmp_path_factory.mktemp("layout") / "detector.onnx"
        return export_onnx(build_network(), file, metadata)

    return export_cached_layout


@pytest.fixture(scope="module")
def dynamic_detector_file(tmp_path_factory):
    return export_onnx(
        DynamicSizeHead(),
        tmp_path_factory.mktemp("dynamic") / "detector.onnx",
        build_metadata(1, imgsz=[128, 128], stride=32),
        dynamic_axes={"images": {2: "height", 3: "width"}},
    )


def evaluate_photo(photo, **options):
    return physpatch.evaluate([photo], label=0, **options).shots[0].verdicts[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_gives_expected_box_and_exact_gradient(export_layout, layout):
    model = physpatch.load_model(export_layout(layout))
    result = evaluate_photo(create_photo(), model=model)
    (detection,) = result.boxes
    assert not result.success
    assert detection.index == 0
    assert detection.box == pytest.approx(EXPECTED_BOX, abs=0.1)
    assert detection.confidence == pytest.approx(compute_expected_confidence(), abs=5e-3)
    assert evaluate_photo(create_photo(color=BACKGROUND_COLOR), model=model).boxes == []
    assert assert_fgsm_step_increases_margin(model, create_photo()).notes == []


def test_yolox_letterbox_is_at_top_left(export_layout):
    (detection,) = evaluate_photo(create_photo((256, 150)), model=export_layout("yolox")).boxes
    assert detection.box == pytest.approx(EXPECTED_BOX, abs=0.1)
    assert detection.confidence == pytest.approx(compute_expected_confidence(), abs=5e-3)


def test_unknown_box_encoding_is_rejected_by_every_command(tmp_path, toy_inputs):
    file = export_onnx(PostprocessedHead(exports.normalize_boxes), tmp_path / "a.onnx")
    for run_command in (
        partial(physpatch.evaluate, label=0),
        partial(physpatch.capture, out=tmp_path / "scene"),
        partial(physpatch.optimize, art=toy_inputs.art, prior="none", out=tmp_path / "run"),
    ):
        with pytest.raises(UserError, match=r"unknown box encoding.*top left corner"):
            run_command([create_photo()], model=file)


def test_target_gradient_requires_dense_scores_of_end_to_end_export(export_layout):
    def compute_channel_gradients(layout):
        model = physpatch.load_model(export_layout(layout))
        (image,) = model.preprocessing.preprocess_photos([create_photo(color=BACKGROUND_COLOR)])
        (output,) = model.forward(image.requires_grad_()[None])
        margin = Disappearance(0, 1).compute_margin(output, soft=True)
        return torch.autograd.grad(margin, image)[0].sum((1, 2))

    red, green, blue = compute_channel_gradients("end to end")
    assert green > 0 > max(red, blue)
    with pytest.raises(UserError, match=r"target.*no gradient"):
        compute_channel_gradients("end to end, 2 x 320")


@pytest.mark.parametrize("layout", ["no metadata", "segment"])
def test_missing_class_name_does_not_change_the_layout(export_layout, layout):
    with pytest.raises(UserError, match="3 classes but 2 class names"):
        evaluate_photo(create_photo(), model=export_layout(layout), classes=CLASS_NAMES[:2])


def test_default_threshold_matches_ultralytics(tmp_path):
    file = export_onnx(DetectionHead(bias=-8.4), tmp_path / "a.onnx", build_metadata())
    (detection,) = evaluate_photo(create_photo(), model=file).boxes
    assert detection.confidence == 0.4013
    assert evaluate_photo(create_photo(), model=file, threshold=0.5).success


def test_default_nms_iou_matches_ultralytics(tmp_path):
    # Boxes of 128 px in adjacent cells of 32 px have an IoU of 0.6.
    head = DetectionHead()
    head.boxes[:, 2:] = 128
    file = export_onnx(head, tmp_path / "a.onnx", build_metadata())
    photo = create_photo()
    photo.paste((220, 26, 26), (64, 64, 128, 128))
    assert len(evaluate_photo(photo, model=file).boxes) == 1
    assert len(evaluate_photo(photo, model=file, nms_iou=0.7).boxes) == 2


def test_dynamic_export_uses_declared_size_and_pads_to_stride(dynamic_detector_file):
    # The photo is resized to 128 x 75, and padded to 128 x 96 with 10 rows above it.
    photo = Image.new("RGB", (256, 150), (230, 26, 26))
    (detection,) = evaluate_photo(photo, model=dynamic_detector_file).boxes
    assert detection.box == pytest.approx((0, -20, 256, 172), abs=0.1)


@pytest.mark.usefixtures("minimal_schedule")
def test_stored_run_keeps_its_detector_settings(
    dynamic_detector_file, tmp_path, caplog, monkeypatch
):
    disable_run_plots(monkeypatch)

    def score_run(**options):
        """Return the logged preprocessing line, and whether the model is the run's original."""
        caplog.clear()
        with caplog.at_level(logging.INFO, "physpatch"):
            result = physpatch.score(tmp_path / "run", **options)
        (line,) = [message for message in caplog.messages if message.startswith("Model")]
        return line, result.is_own_model

    run = physpatch.optimize(
        [make_noisy_image((230, 26, 26), (128, 128))],
        art=make_noisy_image((128, 128, 128)),
        model=dynamic_detector_file,
        input_size=96,
        method="advpatch",
        max_seconds=0.1,
        out=tmp_path / "run",
    )
    assert (run.settings.threshold, run.settings.nms_iou) == (0.25, 0.5)
    line, is_original = score_run()
    assert line.endswith("confidence 0.25, NMS IoU 0.5.")
    assert is_original
    line, is_original = score_run(nms_iou=0.6)
    assert line.endswith("NMS IoU 0.6.")
    assert not is_original

    # A record without `runtime_defaults` must be loaded with the legacy thresholds.
    record_file = tmp_path / "run/run.json"
    record = json.loads(record_file.read_text())
    for key in ("threshold", "nms_iou", "runtime_defaults"):
        del record["settings"][key]
    record_file.write_text(json.dumps(record))
    line, is_original = score_run()
    assert "letterbox to 96x96, centred" in line
    assert line.endswith("confidence 0.5, NMS IoU 0.7.")
    assert is_original


def test_float_export_with_tiny_scores_is_not_reported_as_quantized(tmp_path):
    file = export_onnx(DetectionHead(bias=-15.5, gain=22), tmp_path / "a.onnx")
    model = physpatch.load_model(file)
    assert model.prepare_gradients(model.preprocess([create_photo()])).notes == []


@pytest.fixture(scope="module")
def dynamic_int8_file(export_layout, tmp_path_factory):
    file = tmp_path_factory.mktemp("int8") / "detector.onnx"
    weight_type = quantization.QuantType.QUInt8
    quantization.quantize_dynamic(export_layout("yolov8"), file, weight_type=weight_type)
    return file


def test_dynamic_int8_export_has_gradients_and_is_a_lower_bound(dynamic_int8_file):
    model = physpatch.load_model(dynamic_int8_file)
    (detection,) = evaluate_photo(create_photo(), model=model).boxes
    assert detection.confidence == pytest.approx(compute_expected_confidence(), abs=0.02)
    assert "lower bound" in assert_fgsm_step_increases_margin(model, create_photo()).notes[0]


def test_prepare_gradients_returns_a_copy_that_shares_the_network(dynamic_int8_file):
    (detector,) = physpatch.load_model(dynamic_int8_file).members
    images = detector.preprocessing.preprocess_photos([create_photo()])
    prepared = detector.prepare_gradients(images)
    assert prepared.is_prepared
    assert prepared.gradient_source is not None
    assert not detector.is_prepared
    assert detector.gradient_source is None
    assert prepared.network is detector.network
    assert prepared.prepare_gradients(images) is prepared


def test_int8_export_whose_scores_round_to_zero_is_rejected(tmp_path):
    # One scale covers the scores and boxes of up to 1000 px, so the quantisation step is about 4.
    head = DetectionHead()
    head.boxes[0, 2, 0] = 1000
    file = export_onnx(head, tmp_path / "a.onnx")
    quantization.quantize_static(file, file, CalibrationReader(torch.rand(1, 3, 128, 128)))
    with pytest.raises(UserError, match="every box a confidence of 0"):
        evaluate_photo(create_photo(), model=file)


@pytest.mark.parametrize(
    ("network", "metadata", "message"),
    [
        (DetectionHead(), build_metadata(3, "obb"), "rotated boxes"),
        (PostprocessedHead(lambda head, images: head(images) - 1), None, "no scores in"),
        (make_sparse_end_to_end_head(), None, "Pass the names with classes"),
        (nn.Conv2d(3, 8, 32, 32), None, "neither class scores nor"),
    ],
)
def test_unsupported_export_is_rejected(tmp_path, network, metadata, message):
    with pytest.raises(UserError, match=message):
        physpatch.load_model(export_onnx(network, tmp_path / "a.onnx", metadata))


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("end to end", {"nms_iou": 0.5}, "no NMS step"),
        ("no metadata", {"crop_pct": 0.9}, "crop_pct=0.9 is not supported for a detector"),
        ("no metadata", {"nms_iou": 45}, "nms_iou=45 is out of range"),
    ],
)
def test_unsupported_option_is_rejected(export_layout, layout, options, message):
    with pytest.raises(UserError, match=message):
        physpatch.load_model(export_layout(layout), **options)


@pytest.mark.parametrize(
    ("options", "hint"),
    [({"bgr": True}, "Remove bgr"), ({"normalize": "0.5 0 0 / 1"}, "Use normalize=")],
)
def test_evaluate_rejects_wrong_detector_normalization(export_layout, options, hint):
    file = export_layout("yolov8")
    with pytest.raises(UserError, match=hint):
        evaluate_photo(create_photo(), model=file, classes=CLASS_NAMES, **options)


@pytest.mark.skipif(
    not (SHARED_DATA_DIRECTORY / "models").exists(), reason="requires the published detectors"
)
@pytest.mark.parametrize(
    ("name", "expected_box", "expected_confidence"),
    [
        ("yolo11n_320", (298.6, 116.5, 571.6, 439.8), 0.916),
        ("yolo26n", (292.6, 156.8, 571.5, 438.2), 0.911),
    ],
)
def test_published_detector_matches_reference_runtime(name, expected_box, expected_confidence):
    evaluation = physpatch.evaluate(
        SHARED_DATA_DIRECTORY / "scenes/teddy/00.jpg",
        label="teddy bear",
        model=SHARED_DATA_DIRECTORY / f"models/{name}.onnx",
    )
    detection = evaluation.shots[0].verdicts[0].boxes[0]
    assert detection.name == "teddy bear"
    assert detection.box == pytest.approx(expected_box, abs=2)
    assert detection.confidence == pytest.approx(expected_confidence, abs=0.02)
