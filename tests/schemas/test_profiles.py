import json
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageCms

import physpatch
from physpatch import UserError
from physpatch.eot.printer import apply_lut
from physpatch.schemas.profiles import LUT_INPUT_COLORS, PrinterProfile

ICC_HEADER_SIZE = 128


def build_grayscale_printer_icc():
    """Return a minimal ICC output profile: one ink, with a linear tone response curve."""
    d50_white_point = struct.pack(">3i", 63190, 65536, 54061)
    tags = {b"wtpt": b"XYZ \0\0\0\0" + d50_white_point, b"kTRC": b"curv" + bytes(8)}
    tag_table = struct.pack(">I", len(tags))
    data_offset = ICC_HEADER_SIZE + len(tag_table) + 12 * len(tags)
    tag_data = b""
    for signature, content in tags.items():
        tag_table += signature + struct.pack(">2I", data_offset + len(tag_data), len(content))
        tag_data += content
    header = struct.pack(">I", data_offset + len(tag_data)) + bytes(4)
    header += b"\2\x10\0\0prtrGRAYXYZ " + bytes(12) + b"acsp" + bytes(28) + d50_white_point
    return header.ljust(ICC_HEADER_SIZE, b"\0") + tag_table + tag_data


@given(st.integers(0, 1000))
def test_profile_round_trips_through_json_and_is_exact_at_lut_nodes(tmp_path_factory, seed):
    table = np.random.default_rng(seed).random(LUT_INPUT_COLORS.shape)
    path = tmp_path_factory.mktemp("profile") / "profile.json"
    path.write_text(PrinterProfile.from_table(table, source="icc").to_json(), encoding="utf-8-sig")
    assert np.allclose(apply_lut(LUT_INPUT_COLORS, physpatch.load_profile(path)), table, atol=1e-4)


def test_load_profile_converts_icc_printer_profile(tmp_path):
    (tmp_path / "mono.icm").write_bytes(build_grayscale_printer_icc())
    printed_primaries = apply_lut(np.eye(3), physpatch.load_profile(tmp_path / "mono.icm"))
    # These are the luminances of the sRGB primaries under illuminant D50.
    luminances = np.array([[0.2225], [0.7169], [0.0606]])
    assert np.allclose(printed_primaries, 1.055 * luminances ** (1 / 2.4) - 0.055, atol=0.01)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(), "describes a display"),
        (json.dumps({"format_version": 2}).encode(), "newer physpatch"),
        (json.dumps({"format_version": 1, "table": [[0, 0, 0]]}).encode(), "Cannot open"),
        (b"", "Cannot open"),
    ],
    ids=["display profile", "newer format", "truncated table", "empty file"],
)
def test_load_profile_rejects_invalid_file(tmp_path, content, message):
    (tmp_path / "profile").write_bytes(content)
    with pytest.raises(UserError, match=message):
        physpatch.load_profile(tmp_path / "profile")
