"""Tiny detectors, and functions for comparing a loaded one with its reference runtime."""

import torch
from torch import nn
from torchvision.models import detection, mobilenet_v3_small
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import physpatch
from physpatch.objectives.detection import Disappearance

DETECTOR_OPTIONS = {"num_classes": 3, "min_size": 96, "max_size": 160}


def detect_objects(photo, **options):
    """Return the `(K, 6)` detections of `evaluate`: xyxy in pixels, confidence and class index."""
    (result,) = physpatch.evaluate([photo], label=1, target=0, **options).shots[0].verdicts
    return torch.tensor([[*box.box, box.confidence, box.index] for box in result.boxes])


def reinitialize_weights(network):
    """Apply Kaiming initialisation, so that the untrained output depends on the input."""
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
    return network.eval()


def assert_fgsm_step_increases_margin(model, photo):
    """Check the gradient of the top detection's class, and return the prepared model."""
    inputs = model.preprocess([photo])
    model = model.prepare_gradients(inputs)
    (image,) = inputs[model.preprocessing]
    (clean_output,) = model.predict(image[None])
    objective = Disappearance(int(clean_output[0].detections[0, 5]))

    (output,) = model.forward(image.requires_grad_()[None], "smooth")
    (gradient,) = torch.autograd.grad(objective.compute_margin(output, soft=True), image)
    (perturbed_output,) = model.predict((image + gradient.sign() / 255).detach()[None])

    clean_margin = objective.compute_margin(clean_output, soft=True)
    assert objective.compute_margin(perturbed_output, soft=True) > clean_margin
    return model


def build_backbone():
    backbone = mobilenet_v3_small().features[:4]
    backbone.out_channels = 24
    return backbone


def build_faster_rcnn():
    return detection.FasterRCNN(
        build_backbone(),
        rpn_anchor_generator=AnchorGenerator(((32,),), ((1,),)),
        box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
        rpn_post_nms_top_n_test=20,
        **DETECTOR_OPTIONS,
    )


def build_retinanet():
    anchor_generator = AnchorGenerator(((32,),), ((1,),))
    return detection.RetinaNet(
        build_backbone(), anchor_generator=anchor_generator, **DETECTOR_OPTIONS
    )


def build_fcos():
    # The channel count of FCOS's head must be a multiple of its 32 normalisation groups.
    backbone = nn.Sequential(build_backbone(), nn.Conv2d(24, 32, 1))
    backbone.out_channels = 32
    anchor_generator = AnchorGenerator(((8,),), ((1,),))
    return detection.FCOS(backbone, anchor_generator=anchor_generator, **DETECTOR_OPTIONS)


def save_tiny_detr(directory):
    import transformers

    torch.manual_seed(0)
    config = transformers.DetrConfig(
        backbone_config=transformers.ResNetConfig(
            embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]
        ),
        d_model=32,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        encoder_layers=1,
        decoder_layers=1,
        num_queries=4,
        num_labels=3,
        # transformers 5.0 defaults to a pretrained timm backbone, which excludes `backbone_config`.
        backbone=None,
        use_timm_backbone=False,
        use_pretrained_backbone=False,
    )
    reinitialize_weights(transformers.DetrForObjectDetection(config)).save_pretrained(directory)
