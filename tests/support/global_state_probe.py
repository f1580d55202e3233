"""A script that prints, as JSON, the global state that each physpatch operation changes.

It must run in a new interpreter, in which physpatch's modules have not been imported yet.
"""

import json
import logging
import os
import pkgutil
import random
import sys
import warnings
import zlib
from importlib import import_module
from pathlib import Path

import matplotlib
import numpy as np
import pillow_heif
import torch
from accelerate import PartialState
from PIL import Image, ImageFile
from reportlab import rl_config

import physpatch

# These are imported first, because physpatch cannot control their import side effects.
DEPENDENCIES = (
    *("av", "cv2", "kornia", "matplotlib.figure", "pooch", "rich.progress", "scipy.stats"),
    *("skimage.data", "timm"),
    *("diffusers.models.unets.unet_2d", "diffusers.pipelines.ddpm.pipeline_ddpm"),
)
CLASSIFIER_SOURCE = """
import random, numpy, torch
class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        random.seed(1), numpy.random.seed(1), torch.manual_seed(1)
    def forward(self, images):
        return 200 * images.mean((2, 3))
class Defence(torch.nn.Module):
    def forward(self, images):
        return images + 1e-3 * (random.random() + numpy.random.rand() + torch.rand(()))
"""


def capture_state():
    return {
        "torch RNG": zlib.crc32(torch.get_rng_state().numpy()),
        "NumPy RNG": (zlib.crc32(np.random.get_state()[1]), np.random.get_state()[2]),
        "Python RNG": random.getstate(),
        "PartialState": dict(PartialState._shared_state),
        "Pillow limits": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "Pillow HEIF plugin": "HEIF" in Image.OPEN,
        "torch modes": (
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
        ),
        "torch backends": (
            torch.backends.cudnn.conv.fp32_precision,
            torch.backends.cuda.matmul.fp32_precision,
            torch.backends.cudnn.benchmark,
            torch.are_deterministic_algorithms_enabled(),
        ),
        "NumPy error handling": np.geterr(),
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "reportlab": rl_config.useA85,
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "environment": dict(os.environ),
        "import system": (list(sys.path), sys.dont_write_bytecode),
    }


def import_package():
    for module in pkgutil.walk_packages(physpatch.__path__, "physpatch."):
        import_module(module.name)


def main(prior_directory):
    Path("network.py").write_text(CLASSIFIER_SOURCE)
    pillow_heif.from_pillow(Image.new("RGB", (64, 48), (130, 126, 122))).save("photo.heic")
    Image.new("RGB", (40, 30), "gray").save("art.png")
    model_options = {"model": "network.py:Classifier", "input_size": 32}
    operations = {
        "import": import_package,
        "attack": lambda: physpatch.attack(
            "diff-pgd",
            "photo.heic",
            out="a",
            prior=prior_directory,
            defence="network.py:Defence",
            **model_options,
        ),
        "compare": lambda: physpatch.compare(
            "photo.heic", out="c", attacks=["pgd", "autoattack"], defences=["jpeg"], **model_options
        ),
        "optimize": lambda: physpatch.optimize(
            "photo.heic", art="art.png", out="run", method="advpatch", **model_options
        ),
        "load_model": lambda: physpatch.load_model(**model_options).classes,
        "evaluate": lambda: physpatch.evaluate("photo.heic", label=0, **model_options),
    }
    for name in DEPENDENCIES:
        import_module(name)
    changes = {}
    for name, run_operation in operations.items():
        initial_state = capture_state()
        run_operation()
        changes[name] = [
            key for key, value in capture_state().items() if value != initial_state[key]
        ]
    print(json.dumps(changes))


if __name__ == "__main__":
    main(sys.argv[1])
