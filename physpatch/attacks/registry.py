"""The registry that maps each attack's config class to its implementation."""

from collections.abc import Callable
from typing import Any

from physpatch.attacks import autoattack, diff_pgd, multi_norm, pgd, style
from physpatch.attacks.base import AttackBatch, AttackOutput, AuxiliaryNetworks, concatenate_outputs
from physpatch.attacks.config import AttackConfig
from physpatch.device import run_in_batches
from physpatch.errors import UserError, format_option

ATTACKS: dict[type[AttackConfig], Callable[[AttackBatch, Any, AuxiliaryNetworks], AttackOutput]] = {
    pgd.PGDConfig: pgd.run_pgd,
    diff_pgd.DiffPGDConfig: diff_pgd.run_diff_pgd,
    style.StyleConfig: style.run_style_attack,
    style.AdvCamConfig: style.run_advcam,
    multi_norm.MPAConfig: multi_norm.run_mpa,
    multi_norm.MSDConfig: multi_norm.run_msd,
    multi_norm.WorstCaseConfig: multi_norm.run_worst_case,
    autoattack.AutoAttackConfig: autoattack.run_autoattack,
}


def get_config_class(method: str) -> type[AttackConfig]:
    """Return the config class for a method name such as "pgd"."""
    config_classes = {config_class.get_method_name(): config_class for config_class in ATTACKS}
    if method not in config_classes:
        raise UserError(
            f"{format_option('method', method)} is not a known attack.\n"
            f"Choose from {', '.join(config_classes)}."
        )
    return config_classes[method]


def run_attack(
    batch: AttackBatch, config: AttackConfig, networks: AuxiliaryNetworks
) -> AttackOutput:
    """Run the attack that is registered for the type of `config`.

    If the device runs out of memory, the batch is halved until it fits.
    """
    run_method = ATTACKS[type(config)]
    outputs = run_in_batches(
        lambda indices: run_method(batch[indices], config, networks), len(batch), len(batch)
    )
    return concatenate_outputs(outputs)
