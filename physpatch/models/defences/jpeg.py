"""The JPEG defence: Pillow on the CPU, and the same integer arithmetic as tensors elsewhere.

The tensor version has the rounding of libjpeg-turbo's baseline 4:2:0 codec, so it returns Pillow's
pixels with no transfer. Entropy coding is lossless, and is omitted.
"""

import io
from functools import cache

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from physpatch.device import get_constant
from physpatch.imaging.conversion import encode_image, to_batch, to_image

JPEG_QUALITY = 75
BLOCK_PX = 8

# The colour conversions of JFIF, with 16 fractional bits.
RGB_TO_YCBCR = (19595, 38470, 7471), (-11059, -21709, 32768), (32768, -27439, -5329)
YCBCR_TO_RGB = (65536, 0, 91881), (65536, -22554, -46802), (65536, 116130, 0)
# The matrix of libjpeg's accurate integer DCT, which is `sqrt(8)` times the orthonormal one, with
# 13 fractional bits.
DCT_MATRIX = (
    (8192, 8192, 8192, 8192, 8192, 8192, 8192, 8192),
    (11363, 9633, 6437, 2260, -2260, -6437, -9633, -11363),
    (10703, 4433, -4433, -10703, -10703, -4433, 4433, 10703),
    (9633, -2259, -11362, -6436, 6436, 11362, 2259, -9633),
    (8192, -8192, -8192, 8192, 8192, -8192, -8192, 8192),
    (6437, -11362, 2261, 9633, -9633, -2261, 11362, -6437),
    (4433, -10704, 10704, -4433, -4433, 10704, -10704, 4433),
    (2260, -6436, 9633, -11363, 11363, -9633, 6436, -2260),
)


def compress_jpeg(images: Tensor) -> Tensor:
    """Encode and decode `(B, 3, H, W)` images as JPEG (Dziugaite et al., 2016)."""
    if images.device.type != "cpu":
        return simulate_jpeg(images)
    return to_batch(_reencode_image(to_image(image)) for image in images)


def simulate_jpeg(images: Tensor) -> Tensor:
    """Return the result of `compress_jpeg`, computed on the device of `images`."""
    height, width = images.shape[2:]
    # Replicated pixels fill the last blocks. Chroma rows are replicated after the subsampling.
    padding = (0, -width % (2 * BLOCK_PX), 0, height % 2)
    rgb = F.pad(255 * images.detach().clamp(0, 1), padding, "replicate").round().int()
    scaled_ycbcr = _multiply_matrix(rgb.movedim(1, -1), RGB_TO_YCBCR).movedim(-1, 1)
    luma = _descale(scaled_ycbcr[:, :1], 16) - 128
    chroma = _subsample_chroma(_descale(scaled_ycbcr[:, 1:] - 1, 16))

    luma_table, chroma_table = _read_quantization_tables()
    luma = _quantize_blocks(luma, luma_table)
    chroma = _upsample_chroma(_quantize_blocks(chroma, chroma_table)[..., : (width + 1) // 2])

    ycbcr = torch.cat([planes[..., :height, :width] for planes in (luma + 128, chroma)], 1)
    rgb = _descale(_multiply_matrix(ycbcr.movedim(1, -1), YCBCR_TO_RGB), 16).movedim(-1, 1)
    return rgb.clamp(0, 255).contiguous() / 255


def _reencode_image(image: Image.Image) -> Image.Image:
    # torchvision's `jpeg` returns the same pixels, but its codecs are deprecated since 0.29.
    return Image.open(io.BytesIO(encode_image(image, "JPEG", quality=JPEG_QUALITY)))


@cache
def _read_quantization_tables() -> list[tuple[int, ...]]:
    """Return Pillow's luma and chroma tables for `JPEG_QUALITY`, in row-major order."""
    image = _reencode_image(Image.new("RGB", (BLOCK_PX, BLOCK_PX)))
    return [tuple(table) for table in image.quantization.values()]  # type: ignore[attr-defined]


def _multiply_matrix(vectors: Tensor, matrix: tuple[tuple[int, ...], ...]) -> Tensor:
    """Apply `matrix` along the last axis. CUDA has no integer `matmul`."""
    weights = get_constant(matrix, vectors.device, torch.int32)
    return (vectors[..., None, :] * weights).sum(-1, dtype=torch.int32)


def _descale(values: Tensor, bit_count: int) -> Tensor:
    """Divide by `2 ** bit_count`, rounding half up."""
    return (values + (1 << (bit_count - 1))) >> bit_count


def _subsample_chroma(planes: Tensor) -> Tensor:
    """Average 2 x 2 pixels, with libjpeg's rounding bias, which alternates between columns."""
    sums: Tensor = planes.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).sum((3, 5), dtype=torch.int32)
    bias = 1 + torch.arange(sums.shape[3], dtype=torch.int32, device=sums.device) % 2
    return (sums + bias) >> 2


def _upsample_chroma(planes: Tensor) -> Tensor:
    """Double both sides with libjpeg's triangle filter."""
    for _ in range(2):
        previous = torch.cat([planes[..., :1], planes[..., :-1]], -1)
        following = torch.cat([planes[..., 1:], planes[..., -1:]], -1)
        planes = (3 * planes[..., None] + torch.stack([previous, following], -1)).flatten(-2).mT
    bias = 8 - torch.arange(planes.shape[3], dtype=torch.int32, device=planes.device) % 2
    return (planes + bias) >> 4


def _quantize_blocks(planes: Tensor, table: tuple[int, ...]) -> Tensor:
    """Quantise the block DCT of `(B, C, H, W)` samples in [-128, 127], and invert the DCT."""
    height = planes.shape[2]
    row_indices = torch.arange(height + -height % BLOCK_PX, device=planes.device)
    padded = planes.index_select(2, row_indices.clamp_max(height - 1))
    blocks = padded.unflatten(3, (-1, BLOCK_PX)).unflatten(2, (-1, BLOCK_PX)).transpose(3, 4)
    # The first pass keeps 2 fractional bits, and the coefficients are scaled by 8.
    rows = _descale(_multiply_matrix(blocks, DCT_MATRIX), 11)
    coefficients = _descale(_multiply_matrix(rows.mT, DCT_MATRIX), 15).mT
    steps = get_constant(table, planes.device, torch.int32).view(BLOCK_PX, BLOCK_PX)
    levels = coefficients.sign() * ((coefficients.abs() + 4 * steps) // (8 * steps))
    inverse_matrix = tuple(zip(*DCT_MATRIX, strict=True))
    columns = _descale(_multiply_matrix((levels * steps).mT, inverse_matrix), 11)
    blocks = _descale(_multiply_matrix(columns.mT, inverse_matrix), 18).clamp(-128, 127)
    return blocks.transpose(3, 4).reshape(padded.shape)[:, :, :height]
