"""Test vision models against natural-looking printed adversarial patches."""

from importlib import import_module
from typing import TYPE_CHECKING

from physpatch.config import VERSION
from physpatch.errors import UserError

if TYPE_CHECKING:
    from physpatch.api.attack import attack
    from physpatch.api.audit import audit
    from physpatch.api.augment import augment
    from physpatch.api.calibrate import calibrate, preview
    from physpatch.api.capture import capture
    from physpatch.api.compare import compare
    from physpatch.api.demo import demo
    from physpatch.api.eot import EOT
    from physpatch.api.evaluate import evaluate
    from physpatch.api.harden import harden
    from physpatch.api.load_model import load_model
    from physpatch.api.optimize import optimize
    from physpatch.api.optimize_patch import optimize_patch
    from physpatch.api.printing import print_chart, print_marker, print_sticker
    from physpatch.api.refine import refine
    from physpatch.api.score import score
    from physpatch.api.tensor_attacks import MPA, PGD, DiffPGD
    from physpatch.hardening.adversary import PatchAdversary
    from physpatch.hardening.random_sticker import RandomSticker
    from physpatch.io.records import load_audit, load_profile, load_run

__version__ = VERSION
__all__ = [
    "EOT",
    "MPA",
    "PGD",
    "DiffPGD",
    "PatchAdversary",
    "RandomSticker",
    "UserError",
    "attack",
    "audit",
    "augment",
    "calibrate",
    "capture",
    "compare",
    "demo",
    "evaluate",
    "harden",
    "load_audit",
    "load_model",
    "load_profile",
    "load_run",
    "optimize",
    "optimize_patch",
    "preview",
    "print_chart",
    "print_marker",
    "print_sticker",
    "refine",
    "score",
]

# The module that defines each lazily imported name.
_MODULE_NAMES = {
    "DiffPGD": "api.tensor_attacks",
    "EOT": "api.eot",
    "MPA": "api.tensor_attacks",
    "PGD": "api.tensor_attacks",
    "PatchAdversary": "hardening.adversary",
    "RandomSticker": "hardening.random_sticker",
    "attack": "api.attack",
    "audit": "api.audit",
    "augment": "api.augment",
    "calibrate": "api.calibrate",
    "capture": "api.capture",
    "compare": "api.compare",
    "demo": "api.demo",
    "evaluate": "api.evaluate",
    "harden": "api.harden",
    "load_audit": "io.records",
    "load_model": "api.load_model",
    "load_profile": "io.records",
    "load_run": "io.records",
    "optimize": "api.optimize",
    "optimize_patch": "api.optimize_patch",
    "preview": "api.calibrate",
    "print_chart": "api.printing",
    "print_marker": "api.printing",
    "print_sticker": "api.printing",
    "refine": "api.refine",
    "score": "api.score",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import a public name on first use, so that `--help` does not import torch."""
        if name not in _MODULE_NAMES:
            raise AttributeError(f"module 'physpatch' has no attribute '{name}'")
        from physpatch.rng import preserve_rng_state

        with preserve_rng_state():  # importing rich draws from Python's global generator
            return getattr(import_module(f"physpatch.{_MODULE_NAMES[name]}"), name)
