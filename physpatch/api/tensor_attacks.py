"""`PGD`, `DiffPGD` and `MPA`: digital attacks from image tensors to image tensors."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Integral
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from physpatch.attacks import registry
from physpatch.attacks.arguments import (
    TransformedModel,
    parse_class_indices,
    parse_mask,
    wrap_loss,
)
from physpatch.attacks.base import (
    AttackBatch,
    AttackedModel,
    AttackOutput,
    AuxiliaryNetworks,
    ClassificationLoss,
    require_classifier,
)
from physpatch.attacks.config import IterativeConfig
from physpatch.attacks.diff_pgd import DiffPGDConfig
from physpatch.attacks.live_model import LiveEnsemble
from physpatch.attacks.multi_norm import MPAConfig
from physpatch.attacks.norms import sample_delta
from physpatch.attacks.pgd import PGDConfig
from physpatch.config import DEFAULT_OPTIMIZATION, Epsilon, Norm, Preset
from physpatch.diffusion.prior import Prior, load_prior
from physpatch.errors import UserError, format_option
from physpatch.imaging.validation import (
    ImageTransform,
    require_callable,
    validate_images,
    validate_transform,
)
from physpatch.io.files import PathLike
from physpatch.models.classes import ClassNames
from physpatch.models.detectors.torchvision import is_detector
from physpatch.models.ensemble import Ensemble
from physpatch.models.loading import ModelArgument, ModelOptions, load_ensemble, pop_model_options
from physpatch.rng import make_generator, preserve_rng_state

Labels = Tensor | Sequence[int]
Target = int | str | Tensor | Sequence[int]

MODULE_OPTIONS = {"classes", "multi_label"}  # The model options that need no copy of a module.
# The constructor validates the options for this size, at which every plausible epsilon is valid.
MAX_INPUT_SIZE = (4096, 4096)


class TensorAttack:
    """Base class of the attacks on tensors. `PGD` documents the arguments."""

    _config_class: ClassVar[type[IterativeConfig]]

    def __init__(
        self,
        model: ModelArgument,
        *,
        target: Target | None = None,
        mask: Tensor | None = None,
        transform: ImageTransform | None = None,
        loss: ClassificationLoss | None = None,
        quantize: bool = False,
        preset: Preset = "default",
        seed: int = DEFAULT_OPTIMIZATION.seed,
        **options: Any,
    ) -> None:
        require_callable(transform, "transform")
        require_callable(loss, "loss")
        model_options = pop_model_options(options)
        self._target = target
        self._mask = mask
        self._transform = transform
        self._loss = None if loss is None else wrap_loss(loss)
        self._quantize = quantize
        self._preset = preset
        self._seed = seed
        self._options = {name: value for name, value in options.items() if value is not None}
        self._create_config(MAX_INPUT_SIZE, has_mask=False).validate_requirements(False)
        self._model = _load_attacked_model(model, model_options)
        self._generator = make_generator("tensor attack", seed)
        self._random_start = False
        self._is_transform_validated = False

    def __call__(
        self,
        images: Tensor,
        labels: Labels,
        *,
        target: Target | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Return adversarial images with the shape, dtype and device of `images`.

        Args:
            images: `(B, 3, H, W)` floats in [0, 1].
            labels: `(B,)` true class indices.
            target, mask: These override the constructor's values for this call.
        """
        return _match_input(self._run_attack(images, labels, target, mask).adversarial, images)

    def __repr__(self) -> str:
        arguments = self._options | {
            "target": self._target,
            "mask": self._mask,
            "random_start": self._random_start or None,
            "quantize": self._quantize or None,
            "preset": None if self._preset == "default" else self._preset,
        }
        parts = [
            f"{name}={_format_argument(value)}"
            for name, value in arguments.items()
            if value is not None
        ]
        return f"{type(self).__name__}({', '.join([' + '.join(self._model.names), *parts])})"

    def _run_attack(
        self,
        images: Tensor,
        labels: Labels,
        target: Target | None,
        mask: Tensor | None,
        **config_overrides: Any,
    ) -> AttackOutput:
        validate_images(images, "images")
        target = self._target if target is None else target
        mask = self._mask if mask is None else mask
        height, width = images.shape[2:]
        config = self._create_config((width, height), mask is not None, **config_overrides)
        device = self._get_device(images)
        with self._isolate_call(device):
            clean_images = images.detach().to(device, self._get_dtype(images))
            clean_images = clean_images.clamp(0, 1)
            mask = None if mask is None else parse_mask(mask, clean_images)
            model = self._prepare_model(clean_images)
            clean_images = clean_images.contiguous(memory_format=self._get_memory_format(config))
            batch = AttackBatch(
                images=clean_images,
                labels=parse_class_indices(labels, "labels", clean_images, self._class_count),
                target=None if target is None else self._parse_target(target, clean_images),
                mask=mask,
                seed=self._seed,
                model=model,
                quantize=self._quantize,
                initial_delta=self._sample_initial_delta(clean_images, config),
                loss=self._loss,
            )
            return registry.run_attack(batch, config, self._load_networks(device))

    @property
    def _class_count(self) -> int:
        model = self._model
        return len(model.classes) if isinstance(model, Ensemble) else model.members[0].class_count

    def _create_config(
        self, input_size: tuple[int, int], has_mask: bool, **overrides: Any
    ) -> IterativeConfig:
        return self._config_class.from_options(
            input_size, self._preset, has_mask, self._quantize, **self._options | overrides
        )

    def _get_device(self, images: Tensor) -> torch.device:
        if isinstance(self._model, Ensemble):
            return self._model.device
        return self._model.members[0].get_reference_tensor(images).device

    def _get_dtype(self, images: Tensor) -> torch.dtype:
        """Return float32, unless float64 images meet a module that takes them as they are."""
        if isinstance(self._model, Ensemble):
            return torch.float32
        return torch.promote_types(images.dtype, torch.float32)

    def _get_memory_format(self, config: IterativeConfig) -> torch.memory_format:
        """Return the module's layout if the steps are elementwise, so that none converts it."""
        if isinstance(self._model, LiveEnsemble) and config.budgets.keys() == {"linf"}:
            return self._model.members[0].memory_format
        return torch.contiguous_format

    @contextmanager
    def _isolate_call(self, device: torch.device) -> Iterator[None]:
        """Make the attack independent of the caller's autograd, autocast and random state."""
        seed = None
        if self._transform is not None or self._loss is not None:
            # These may draw from the global generators, and each call must draw new values.
            seed = int(torch.randint(2**31, (), generator=self._generator, device="cpu"))
        with ExitStack() as stack:
            stack.enter_context(preserve_rng_state(seed))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
            for device_type in {"cpu", device.type}:
                if torch.is_autocast_enabled(device_type):
                    stack.enter_context(torch.autocast(device_type, enabled=False))
            if isinstance(self._model, LiveEnsemble):
                stack.enter_context(self._model.use_evaluation_mode())
            yield

    def _prepare_model(self, images: Tensor) -> AttackedModel:
        """Check the gradients at the first call, and return the model behind `transform`."""
        transform = self._transform
        if transform is not None and not self._is_transform_validated:
            validate_transform(transform, images)
            self._is_transform_validated = True
        if not self._model.is_prepared:
            self._model = self._model.prepare_gradients(_select_model_inputs(images, transform))
        return self._model if transform is None else TransformedModel(self._model, transform)

    def _parse_target(self, target: Target, images: Tensor) -> Tensor:
        indices: Any = target
        if isinstance(target, str):
            try:
                indices = self._model.classes.find_index(target)
            except UserError as error:
                raise UserError(f"{format_option('target', target)} is invalid. {error}") from None
        if isinstance(indices, Integral):
            indices = [indices] * len(images)
        elif isinstance(indices, Tensor) and indices.ndim == 0:
            indices = indices.expand(len(images))
        return parse_class_indices(indices, "target", images, self._class_count)

    def _sample_initial_delta(self, images: Tensor, config: IterativeConfig) -> Tensor | None:
        if not self._random_start:
            return None
        ((norm, epsilon),) = config.budgets.items()
        return sample_delta(norm, epsilon, images.shape, self._generator).to(images)

    def _load_networks(self, device: torch.device) -> AuxiliaryNetworks:
        return AuxiliaryNetworks()


class PGD(TensorAttack):
    """Projected gradient descent on image tensors.

    Args:
        model: An `nn.Module` from `(B, 3, H, W)` images in [0, 1] to logits, or a list of them.
            Each call attacks its current weights, in evaluation mode, and leaves it unchanged.
            Anything else that `load_model` accepts or returns is attacked as a frozen copy.
        eps: The radius of the ball, on a scale of 0 to 1. The linf default is 16/255.
        norm: "linf", "l2" or "l1".
        steps: The number of steps. The default is 10.
        step_size: The default is `eps / 8`, or more if `steps` would not reach `eps`.
        early_stop: Whether each image stops at its first success, as in the `attack` command.
        random_start: Whether to start from a uniform sample of the ball, which each call redraws.
        options: The keywords below, and those of `load_model`.

    Keyword Args:
        target: A class index, a class name or `(B,)` indices. The default is untargeted.
        mask: `(B or 1, 1, H, W)`, with 1 where a pixel is editable.
        transform: A differentiable map from images to images that precedes the model.
        loss: A function of `(logits, labels)` to maximise, or of `(logits, target)` to minimise.
        quantize: Whether to round the perturbation to multiples of 1/255, as the commands do.
        preset: "paper" selects the published hyperparameters.
        seed: Seeds the random start, the diffusion noise and a random `transform`.

    Example:
        >>> attack = physpatch.PGD(model, eps=8 / 255)
        >>> adversarial_images = attack(images, labels)
    """

    _config_class = PGDConfig

    def __init__(
        self,
        model: ModelArgument,
        eps: Epsilon | None = None,
        *,
        norm: Norm | None = None,
        steps: int | None = None,
        step_size: Epsilon | None = None,
        early_stop: bool | None = False,
        random_start: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            model,
            eps=eps,
            norm=norm,
            steps=steps,
            step_size=step_size,
            early_stop=early_stop,
            **options,
        )
        self._random_start = random_start


class DiffPGD(PGD):
    """Diff-PGD (Xue et al., 2023): PGD through SDEdit. A call returns x^n, which is within `eps`.

    Args:
        prior: The diffusion prior's hub id or path. It loads at the first call.
        options: `gradient`, `refresh`, `ddim_steps` and `k` as in the `attack` command, and the
            keywords of `PGD`.

    Example:
        >>> attack = physpatch.DiffPGD(model, eps=16 / 255)
        >>> adversarial_images, purified_images = attack.attack_and_purify(images, labels)
    """

    _config_class = DiffPGDConfig

    def __init__(
        self,
        model: ModelArgument,
        eps: Epsilon | None = None,
        *,
        prior: PathLike = DEFAULT_OPTIMIZATION.prior,
        **options: Any,
    ) -> None:
        super().__init__(model, eps, **options)
        self._prior_name = str(prior)
        self._priors: dict[torch.device, Prior] = {}

    def attack_and_purify(
        self,
        images: Tensor,
        labels: Labels,
        *,
        target: Target | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return x^n, as a call does, and its SDEdit output x^n_0, which may exceed `eps`."""
        output = self._run_attack(images, labels, target, mask, purify=True)
        purified = output.extra_images["purified"].clamp(0, 1).to(images).contiguous()
        return _match_input(output.adversarial, images), purified

    def _create_config(
        self, input_size: tuple[int, int], has_mask: bool, **overrides: Any
    ) -> IterativeConfig:
        return super()._create_config(input_size, has_mask, **{"purify": False} | overrides)

    def _load_networks(self, device: torch.device) -> AuxiliaryNetworks:
        if device not in self._priors:
            self._priors = {device: load_prior(self._prior_name, device)}
        return AuxiliaryNetworks(prior=self._priors[device])


class MPA(TensorAttack):
    """The Multiple Perturbation Attack, in which each norm bounds the elements assigned to it.

    Args:
        eps_linf, eps_l2, eps_l1: The norms to use. With none, they are 2/255, 0.25 and 4.
        options: `steps` (20), `inner_steps` and `early_stop` (True) as in the `attack` command,
            and the keyword arguments that `PGD` lists.

    Example:
        >>> adversarial_images = physpatch.MPA(model, eps_linf=2 / 255, eps_l1=4)(images, labels)
    """

    _config_class = MPAConfig

    def __init__(
        self,
        model: ModelArgument,
        *,
        eps_linf: Epsilon | None = None,
        eps_l2: Epsilon | None = None,
        eps_l1: Epsilon | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, eps_linf=eps_linf, eps_l2=eps_l2, eps_l1=eps_l1, **options)


def _load_attacked_model(model: ModelArgument, options: ModelOptions) -> Ensemble | LiveEnsemble:
    """Return the caller's modules without a copy, or else the result of `load_model`."""
    members = list(model) if isinstance(model, list | tuple) else [model]
    modules = [member for member in members if isinstance(member, nn.Module)]
    if not modules or any(map(is_detector, modules)):
        if not all(
            isinstance(member, str | os.PathLike | nn.Module | Ensemble) for member in members
        ):
            raise UserError(
                f"model has type {type(model).__name__}.\n"
                "Pass an nn.Module, or anything that load_model accepts or returns."
            )
        ensemble = load_ensemble(**options | ModelOptions(model=model))
        require_classifier(ensemble)
        return ensemble

    hint = "Pass load_model(model, ...), which is a frozen copy"
    if len(modules) < len(members):
        raise UserError(f"model mixes modules with other models.\n{hint}.")
    if unsupported := {name for name, value in options.items() if value} - MODULE_OPTIONS:
        raise UserError(
            f"{format_option(min(unsupported))} does not apply to an nn.Module, which is attacked "
            f"as it is.\n{hint}, or preprocess the images in {format_option('transform')}."
        )
    classes = options.get("classes")
    class_names = None if classes is None else ClassNames.from_option(classes)
    return LiveEnsemble(modules, class_names, bool(options.get("multi_label")))


def _select_model_inputs(images: Tensor, transform: ImageTransform | None) -> Tensor:
    """Return images of the size that the model receives, in [0, 1], for its gradient check."""
    return images if transform is None else transform(images.clone()).clamp(0, 1)


def _match_input(adversarial: Tensor, images: Tensor) -> Tensor:
    """Return `adversarial` with the dtype and device of `images`, and no larger a perturbation."""
    adversarial = adversarial.to(images.device).contiguous()
    if adversarial.dtype == images.dtype:
        return adversarial
    clean = images.detach().clamp(0, 1)
    delta = adversarial - clean.to(adversarial.dtype)
    converted = (clean + delta).clamp(0, 1).to(images.dtype)
    is_rounded_outwards = (converted.to(delta.dtype) - clean.to(delta.dtype)).abs() > delta.abs()
    return torch.where(is_rounded_outwards, converted.nextafter(clean), converted).contiguous()


def _format_argument(value: object) -> str:
    if isinstance(value, Tensor):
        return f"<tensor {tuple(value.shape)}>"
    return f"{value:.4g}" if isinstance(value, float) else " ".join(repr(value).split())
