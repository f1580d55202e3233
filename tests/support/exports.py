"""Tiny exported models: a classifier in each file format, and detectors in each ONNX layout.

For the detectors, class 0 is red, 1 is green and 2 is blue, and only the cells of stride 32 can
detect an object. The square of `create_photo` fills one such cell, whose box is `EXPECTED_BOX` in
every layout.
"""

import math

import onnx
import torch
from onnxruntime import quantization
from PIL import Image
from skimage import data
from torch import nn
from torchvision.ops import box_convert, nms

from physpatch.imaging.conversion import to_batch

# These are eight 32 x 24 px inputs for `make_small_classifier`.
SAMPLE_PHOTOS = [
    Image.fromarray(data.astronaut()[32 * index :, 64 * index :][:24, :32]) for index in range(8)
]
SAMPLE_BATCH = to_batch(SAMPLE_PHOTOS)

INPUT_SIZE = 128
STRIDES = (8, 16, 32)
CLASS_NAMES = ["red", "green", "blue"]
# This box is in pixels of the photo, which is twice as large as the input.
EXPECTED_BOX = (112, 48, 208, 144)
BOX_SIZE_PX = 48


def make_small_classifier(channel_count=3):
    """Return a seeded CNN that maps `(B, channel_count, 24, 32)` images to four logits."""
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(channel_count, 8, 3), nn.ReLU(), nn.AvgPool2d(4), nn.Flatten(), nn.Linear(280, 4)
    )
    return network.eval().requires_grad_(False)


def export_network(network, example, file):
    """Export to ONNX, `.pt2` or TorchScript by suffix. A "dynamo" filename uses that exporter."""
    if file.suffix == ".onnx":
        use_dynamo = "dynamo" in file.name
        torch.onnx.export(network.eval(), (example,), file, dynamo=use_dynamo, verbose=False)
    elif file.suffix == ".pt2":
        torch.export.save(torch.export.export(network, (example,)), file)
    else:
        torch.jit.trace(network, example).save(file)
    return file


def export_onnx(network, file, metadata=None, example=None, **options):
    """Export with the input name "images", and store each `metadata` value as a string."""
    if example is None:
        example = torch.zeros(1, 3, INPUT_SIZE, INPUT_SIZE)
    torch.onnx.export(
        network.eval(), (example,), file, dynamo=False, input_names=["images"], **options
    )
    model = onnx.load(file)
    onnx.helper.set_model_props(model, {key: str(value) for key, value in (metadata or {}).items()})
    onnx.save(model, file)
    return file


class CalibrationReader(quantization.CalibrationDataReader):
    """Feeds `images` one at a time to the static quantisation of an `export_onnx` file."""

    def __init__(self, images):
        self.feeds = iter({"images": image.numpy()} for image in images.split(1))

    def get_next(self):
        return next(self.feeds, None)


def build_metadata(class_count=3, task="detect", **extra):
    """Return metadata in the form of an Ultralytics export."""
    return {"task": task, "names": dict(enumerate(CLASS_NAMES[:class_count])), **extra}


def create_photo(size=(256, 256), color=(230, 26, 26), gray_level=114):
    """Return a grey photo with a 64 px square of `color`."""
    photo = Image.new("RGB", size, (gray_level,) * 3)
    photo.paste(color, (128, 64, 192, 128))
    return photo


def compute_expected_confidence(bias=-5.0):
    """Return the confidence of `DetectionHead` for the default square of `create_photo`."""
    return 1 / (1 + math.exp(-(10 * (230 - 26) / 255 + bias)))


class DetectionHead(nn.Module):
    """Outputs `(1, 4 + class_count, anchors)`: a box in pixels, followed by sigmoid scores."""

    def __init__(self, class_count=3, bias=-5.0, gain=10.0, box_format="cxcywh"):
        super().__init__()
        self.convolutions = nn.ModuleList()
        channel_contrast = (1.5 * torch.eye(3) - 0.5)[:class_count, :, None, None]
        for stride in STRIDES:
            convolution = nn.Conv2d(3, class_count, stride, stride)
            convolution.weight.data[:] = gain * channel_contrast / stride**2
            convolution.bias.data[:] = bias if stride == 32 else -gain - 5
            self.convolutions.append(convolution)
        boxes = [
            ((column + 0.5) * stride, (row + 0.5) * stride, BOX_SIZE_PX, BOX_SIZE_PX)
            for stride in STRIDES
            for row in range(INPUT_SIZE // stride)
            for column in range(INPUT_SIZE // stride)
        ]
        self.register_buffer(
            "boxes", box_convert(torch.tensor(boxes), "cxcywh", box_format).T[None]
        )

    def compute_logits(self, images):
        return [convolution(images).flatten(2) for convolution in self.convolutions]

    def forward(self, images):
        return torch.cat([self.boxes, torch.cat(self.compute_logits(images), 2).sigmoid()], 1)


class PostprocessedHead(nn.Module):
    """Outputs `postprocess(head, images)` for a `DetectionHead`."""

    def __init__(self, postprocess, **head_options):
        super().__init__()
        self.head = DetectionHead(**head_options)
        self.postprocess = postprocess

    def forward(self, images):
        return self.postprocess(self.head, images)


def append_columns(head, images):
    """Append columns with values outside [0, 1], like mask coefficients or keypoints."""
    return torch.cat([head(images), head.boxes - 60], 1)


def normalize_boxes(head, images):
    """Scale the boxes to [0, 1], which is not a supported encoding."""
    table = head(images)
    return torch.cat([table[:, :4] / INPUT_SIZE, table[:, 4:]], 1)


def encode_yolox(head, images):
    """Return undecoded YOLOX rows for BGR `images` in [0, 255].

    The objectness is the top class's sigmoid, and the class scores are a softmax.
    """
    levels = []
    level_logits = head.compute_logits(images[:, [2, 1, 0]] / 255)
    for stride, logits in zip(STRIDES, level_logits, strict=True):
        log_size = math.log(BOX_SIZE_PX / stride)
        boxes = torch.tensor([0.5, 0.5, log_size, log_size]).view(1, 4, 1)
        objectness = logits.amax(1, keepdim=True).sigmoid()
        scores = (4 * logits).softmax(1)
        levels.append(torch.cat([boxes.expand(1, 4, logits.shape[2]), objectness, scores], 1))
    return torch.cat(levels, 2).transpose(1, 2)


def decode_yolox(head, images):
    """Return the rows of `encode_yolox`, with the boxes in pixels."""
    return torch.cat([head.boxes.transpose(1, 2), encode_yolox(head, images)[..., 4:]], 2)


def encode_yolov5_lite(head, images):
    """Return undecoded YOLOv5 rows, in which only each cell's second anchor has a high objectness.

    At stride 32, that anchor is 156 x 198 px.
    """
    box = torch.tensor([0.5, 0.5, (BOX_SIZE_PX / 156) ** 0.5 / 2, (BOX_SIZE_PX / 198) ** 0.5 / 2])
    levels = []
    for logits in head.compute_logits(images):
        for objectness in (0.01, 1, 0.01):
            constants = torch.cat([box, torch.tensor([objectness])]).view(1, 5, 1)
            levels.append(torch.cat([constants.expand(1, 5, logits.shape[2]), logits.sigmoid()], 1))
    return torch.cat(levels, 2).transpose(1, 2)


def select_top_rows(head, images, row_count=300, has_dense_table=True):
    """Return the end-to-end layout. `head` must have xyxy boxes."""
    if has_dense_table:
        table = head(images)[0].T
        boxes, scores = table[:, :4], table[:, 4:]
    else:
        boxes = head.boxes[0].T
        scores = torch.cat(head.compute_logits(images), 2)[0].T.sigmoid()
    confidences, labels = scores.max(1)
    confidences, indices = confidences.topk(row_count)
    return torch.cat([boxes[indices], confidences[:, None], labels[indices, None].float()], 1)[None]


def apply_nms(head, images):
    """Return rows above a confidence of 0.25, zero-padded as in Ultralytics' `nms=True` export."""
    table = head(images)[0].T
    confidences, labels = table[:, 4:].max(1)
    boxes = box_convert(table[:, :4], "cxcywh", "xyxy")
    rows = torch.cat([boxes, confidences[:, None], labels[:, None].float()], 1)[confidences > 0.25]
    rows = rows[nms(rows[:, :4], rows[:, 4], 0.5)]
    return torch.cat([rows, torch.zeros(300, 6)])[None, :300]


def run_in_float16(head, images):
    return head.half()(images.half()).float()
