import copy
import struct
import zlib
from dataclasses import make_dataclass

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from physpatch.io.fingerprints import compute_checksum, compute_fingerprint


class Clamp(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def forward(self, images):
        return images.clamp(max=self.limit)


def build_hooked_module(gain):
    module = nn.Identity()
    module.register_forward_hook(lambda _module, _inputs, output: gain * output)
    return module


def build_module_with_global(limit):
    namespace = {"LIMIT": limit}
    exec("def forward(self, images): return images.clamp(max=LIMIT)", namespace)
    return type("Network", (nn.Module,), {"forward": namespace["forward"]})()


def build_quantized_module(weight):
    layer = nn.Linear(1, 1, bias=False)
    nn.init.constant_(layer.weight, weight)
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))


def build_distinct_objects():
    """Return new objects, of which no two have the same content."""
    objects = [nn.MaxPool2d(2), Image.new("L", (2, 8)), Image.new("L", (8, 2))]
    for value in 2, 3:
        objects += [
            nn.AvgPool2d(value),
            build_quantized_module(value),
            build_hooked_module(value),
            build_module_with_global(value),
            Clamp(np.array([float(value)])),
            Clamp(torch.tensor(value, dtype=torch.bfloat16)),
            torch.jit.script(Clamp(float(value))),
            torch.fx.symbolic_trace(Clamp(float(value))),
        ]
    return objects


@pytest.mark.filterwarnings("ignore")
def test_fingerprint_depends_on_content_only():
    fingerprints = list(map(compute_fingerprint, build_distinct_objects()))
    assert len(set(fingerprints)) == len(fingerprints)
    assert list(map(compute_fingerprint, build_distinct_objects())) == fingerprints
    network = timm.create_model("test_vit")
    assert compute_fingerprint(network) == compute_fingerprint(copy.deepcopy(network))


def test_fingerprint_ignores_class_and_field_names_of_package_dataclasses_only():
    def compute_instance_fingerprint(module_name, class_name, field_name, value):
        cls = make_dataclass(class_name, [field_name])
        cls.__module__ = module_name
        return compute_fingerprint(cls(value))

    original = compute_instance_fingerprint("physpatch.first", "First", "size", 1)
    assert compute_instance_fingerprint("physpatch.second", "Second", "width", 1) == original
    assert compute_instance_fingerprint("physpatch.first", "First", "size", 2) != original
    user_fingerprint = compute_instance_fingerprint("user", "First", "size", 1)
    assert compute_instance_fingerprint("user", "Second", "size", 1) != user_fingerprint


def test_checksum_is_crc32_of_concatenated_content():
    values = torch.tensor([0.5]), Image.new("L", (2, 1), 7), b"raw", "text", None
    expected = zlib.crc32(struct.pack("f", 0.5) + b"\x07\x07" + b"raw" + b"'text'" + b"None")
    assert compute_checksum(*values) == expected
