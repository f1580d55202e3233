"""Rendering of self-contained HTML reports, with all images embedded as data URIs."""

import base64
from datetime import date

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from physpatch.config import MAX_SHOWN_NOTES
from physpatch.formatting import format_area, format_epsilon, format_percent
from physpatch.imaging.artwork import Artwork
from physpatch.imaging.conversion import encode_image, to_image
from physpatch.reporting import audit, hardening, headlines
from physpatch.reporting.images import NORM_COLORS
from physpatch.reporting.tables import format_distortion
from physpatch.schemas.runs import Run

MAX_PNG_SIDE_PX = 640
JPEG_QUALITY = 88
NOTEBOOK_WIDTH_PX = 192
# These are the row headings for the fields of `TransformRanges`.
RANGE_TITLES = {
    "scale": "Scale: patch width / photo's short side",
    "region": "Region: left, top, right, bottom",
    "rotation_deg": "Rotation, degrees",
    "tilt_deg": "Tilt, degrees",
    "zoom": "Zoom",
    "brightness": "Patch brightness",
    "exposure": "Exposure",
    "cast": "Colour cast",
    "ink_black": "Print black level",
    "ink_white": "Print white level",
    "ink_gamma": "Print gamma",
    "ink_dullness": "Print gamut compression",
    "ink_red_green": "Print red-green gain",
    "ink_yellow_blue": "Print yellow-blue gain",
    "ink_tint": "Print tint",
    "glare": "Glare",
    "contrast": "Camera contrast",
    "sharpening": "Camera sharpening",
    "chroma_blur": "Chroma blur",
    "blur_px": "Blur, pixels",
    "noise": "Sensor noise",
}


def render_page(template_name: str, **variables: object) -> str:
    """Render a file from `templates/`, with all text HTML-escaped.

    Each template lists its variables in its first comment, and a missing one is an error.
    """
    environment = Environment(
        loader=PackageLoader("physpatch.reporting"),
        extensions=["jinja2.ext.do"],
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        format_distortion=format_distortion,
        format_area=format_area,
        format_epsilon=format_epsilon,
        format_percent=format_percent,
        to_jpeg_uri=_to_jpeg_uri,
        to_png_uri=_to_png_uri,
        to_svg_uri=_to_svg_uri,
    )
    environment.globals.update(
        audit_text=audit,
        hardening_text=hardening,
        headlines=headlines,
        max_shown_notes=MAX_SHOWN_NOTES,
        norm_colors=NORM_COLORS,
        range_titles=RANGE_TITLES,
        today=date.today(),
    )
    return environment.get_template(template_name).render(variables)


def render_patch_summary(run: Run, artwork: Artwork, patch: Artwork) -> str:
    """Return an HTML fragment for a notebook: the two images above the run's rates."""
    tags = []
    for title, image in ("Unmodified artwork", artwork), ("Adversarial patch", patch):
        uri = _to_png_uri(to_image(image.to_rgba()))
        tags.append(f'<img src="{uri}" alt="{title}" title="{title}" width="{NOTEBOOK_WIDTH_PX}">')
    return f"<div>{' '.join(tags)}{run._repr_html_()}</div>"


def _to_jpeg_uri(image: bytes | Image.Image) -> str:
    """Return a data URI for an image, or for bytes that are already JPEG-encoded."""
    if isinstance(image, Image.Image):
        image = encode_image(image, "JPEG", quality=JPEG_QUALITY)
    return _to_data_uri("image/jpeg", image)


def _to_png_uri(image: Image.Image) -> str:
    thumbnail = image.copy()
    thumbnail.thumbnail((MAX_PNG_SIDE_PX, MAX_PNG_SIDE_PX))
    return _to_data_uri("image/png", encode_image(thumbnail))


def _to_svg_uri(svg: bytes) -> str:
    return _to_data_uri("image/svg+xml", svg)


def _to_data_uri(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
