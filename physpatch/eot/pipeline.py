"""The EOT pipeline of a run: a set of backgrounds with its sampler and its renderer."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from physpatch.config import TransformRanges
from physpatch.eot.backgrounds import Background, BackgroundSet
from physpatch.eot.compositing import PatchSize
from physpatch.eot.geometry import map_to_zoomed_photo, mirror_points
from physpatch.eot.params import TransformParams
from physpatch.eot.renderer import PatchRenderer, ViewTensors
from physpatch.eot.sampling import ViewSampler
from physpatch.eot.surfaces import Surface
from physpatch.imaging.validation import ImageTransform
from physpatch.models.preprocessing import Images, Preprocessing
from physpatch.objectives.base import Objective
from physpatch.schemas.profiles import PrinterProfile
from physpatch.transfer import map_tensors, upload_tensors


class ViewObjects(NamedTuple):
    """The object in each of `B` views."""

    boxes: Tensor  # (B, 4) in fractions of each view, or NaN for a photo with no box
    labels: Tensor | None  # (B,), or None if all photos show one object

    def bind_objective(self, objective: Objective[Any]) -> Objective[Any]:
        """Return `objective` for these objects."""
        objective = objective.with_object_boxes(self.boxes)
        return objective if self.labels is None else objective.with_labels(self.labels)


class ViewBatch(NamedTuple):
    """Views that are prepared for rendering. `params` always stays on the CPU."""

    params: TransformParams
    tensors: dict[Preprocessing, ViewTensors]
    objects: ViewObjects
    photos: Tensor | None = None  # (B, H, W, 3) uint8, if the backgrounds are streamed

    def select_views(self, indices: slice) -> "ViewBatch":
        fields = map_tensors(lambda tensor: tensor[indices], self[1:])
        return ViewBatch(self.params[indices], *fields)


class EOTPipeline:
    """The distribution of views for expectation over transformation.

    Args:
        backgrounds: The photos of the object.
        ranges: The range of each transformation parameter.
        profile: The printer's measured colour response, if it is known.
        surface: The surface under the patch. The default is a plane.
        device: The device to render on. The default is the CPU.
        transform: The user's transform, which is applied to each rendered batch.

    Example:
        >>> eot = EOTPipeline([Background("mug", photo)], TransformRanges())
        >>> images = eot.render(patch_rgba, eot.sampler.sample(8, generator), preprocessing)
    """

    def __init__(
        self,
        backgrounds: Sequence[Background] | BackgroundSet,
        ranges: TransformRanges,
        profile: PrinterProfile | None = None,
        surface: Surface | None = None,
        device: torch.device | None = None,
        transform: ImageTransform | None = None,
    ) -> None:
        self.ranges = ranges
        self.device = device or torch.device("cpu")
        self.transform = transform
        if not isinstance(backgrounds, BackgroundSet):
            backgrounds = BackgroundSet.from_backgrounds(backgrounds)
        self.backgrounds = backgrounds
        self.sampler = ViewSampler(self.backgrounds, ranges)
        self.renderer = PatchRenderer(ranges, profile, surface).to(self.device)

    @cached_property
    def pixels(self) -> Tensor:
        """All the photos on the device, as `BackgroundSet.read_pixels` returns them."""
        return self.backgrounds.read_pixels(range(len(self.backgrounds))).to(self.device)

    def prepare_batch(
        self,
        params: TransformParams,
        preprocessings: Sequence[Preprocessing],
        patch_size: PatchSize | None,
    ) -> ViewBatch:
        """Return the views for each distinct preprocessing, on the CPU. See `upload_tensors`."""
        tensors = {
            preprocessing: self.renderer.prepare_views(
                params, self.backgrounds.get_geometry(preprocessing), patch_size
            )
            for preprocessing in dict.fromkeys(preprocessings)
        }
        photos = None
        if self.backgrounds.is_streamed:
            photos = self.backgrounds.read_pixels(params.photo_index.tolist())
        return ViewBatch(params, tensors, self.locate_objects(params), photos)

    def render_batch(self, patch: Tensor | None, batch: ViewBatch) -> dict[Preprocessing, Images]:
        """Return the inputs of an ensemble for an uploaded `batch`, differentiable in `patch`.

        Args:
            patch: `(1, 4, h, w)` RGBA in [0, 1] on `device`, or None for clean views.

        Returns:
            For each preprocessing, `(B, 3, H, W)` images in [0, 1]. If the photos have different
            input sizes, that is a list of `(3, H, W)` images instead.
        """
        inputs = {}
        for preprocessing, views in batch.tensors.items():
            if batch.photos is None:
                images = self.renderer(patch, self.pixels, views)
            else:
                photo_index = torch.arange(len(batch.photos), device=self.device)
                frames = views.frames._replace(photo_index=photo_index)
                images = self.renderer(patch, batch.photos, views._replace(frames=frames))
            if self.transform is not None:
                images = self.transform(images)
            inputs[preprocessing] = self._crop_to_input_sizes(images, batch.params, preprocessing)
        return inputs

    def render_inputs(
        self, patch: Tensor | None, params: TransformParams, preprocessings: Sequence[Preprocessing]
    ) -> dict[Preprocessing, Images]:
        """Prepare, upload and render the views `params`. See `render_batch`."""
        patch_size = None if patch is None else (patch.shape[2], patch.shape[3])
        batch = upload_tensors(self.prepare_batch(params, preprocessings, patch_size), self.device)
        return self.render_batch(None if patch is None else patch.to(self.device), batch)

    def render(
        self, patch: Tensor | None, params: TransformParams, preprocessing: Preprocessing
    ) -> Images:
        """Return `render_inputs` for a single preprocessing."""
        return self.render_inputs(patch, params, [preprocessing])[preprocessing]

    def compute_apparent_width(self, preprocessings: Sequence[Preprocessing]) -> float:
        """Return the width of a median-scale patch, in pixels of the highest-resolution input."""
        geometries = map(self.backgrounds.get_geometry, preprocessings)
        return max(map(self.renderer.compute_apparent_width, geometries))

    def compute_render_width(self, preprocessings: Sequence[Preprocessing]) -> int:
        """Return the width, in pixels, to which a patch can be downscaled before rendering."""
        geometries = map(self.backgrounds.get_geometry, preprocessings)
        return max(map(self.renderer.compute_render_width, geometries))

    def locate_objects(self, params: TransformParams) -> ViewObjects:
        """Return the box and the label of the object in each view."""
        corners = self.backgrounds.boxes[params.photo_index].view(-1, 2, 2)
        corners = map_to_zoomed_photo(corners, params, self.backgrounds.sizes)
        corners = mirror_points(corners, params)
        labels = self.backgrounds.labels
        return ViewObjects(
            boxes=torch.cat([corners.amin(1), corners.amax(1)], 1),
            labels=None if labels is None else labels[params.photo_index],
        )

    def _crop_to_input_sizes(
        self, images: Tensor, params: TransformParams, preprocessing: Preprocessing
    ) -> Images:
        geometry = self.backgrounds.get_geometry(preprocessing)
        if len(set(geometry.input_sizes)) == 1:
            return images
        view_sizes = [geometry.input_sizes[index] for index in params.photo_index.tolist()]
        return [
            image[:, :height, :width]
            for image, (width, height) in zip(images, view_sizes, strict=True)
        ]
