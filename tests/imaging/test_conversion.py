from PIL import Image

from physpatch.imaging.conversion import to_image, to_tensor

ALL_LEVELS_IMAGE = Image.frombytes("L", (16, 16), bytes(range(256))).convert("RGB")


def test_tensor_round_trip_preserves_every_8_bit_level():
    assert to_image(to_tensor(ALL_LEVELS_IMAGE)).tobytes() == ALL_LEVELS_IMAGE.tobytes()


def test_to_image_clamps_rounding_error_outside_unit_range():
    tensor = to_tensor(ALL_LEVELS_IMAGE) * (1 + 2e-7) - 3e-8
    assert tensor.min() < 0 < 1 < tensor.max()
    assert to_image(tensor).tobytes() == ALL_LEVELS_IMAGE.tobytes()
