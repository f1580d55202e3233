"""Measure a classifier's robust accuracy over a DataLoader, with PGD and MPA.

`python docs/robust_accuracy.py` trains a small network on synthetic images, with and without
adversarial training. To use your own, call `measure_accuracies(model, loader)`.
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import physpatch

EPSILON = 8 / 255


def measure_accuracies(model: nn.Module, loader: DataLoader) -> dict[str, float]:
    """Return the accuracy on clean images and under each attack. Images are in [0, 1]."""
    attacks = {
        "clean": lambda images, labels: images,
        "PGD": physpatch.PGD(model, eps=EPSILON, steps=20, early_stop=True),
        "MPA": physpatch.MPA(model, eps_linf=EPSILON, eps_l2=0.5, eps_l1=4),
    }
    correct_counts = dict.fromkeys(attacks, 0)
    model.eval()
    with torch.no_grad():
        for images, labels in loader:
            for name, attack in attacks.items():
                predictions = model(attack(images, labels)).argmax(1)
                correct_counts[name] += int((predictions == labels).sum())
    return {name: count / len(loader.dataset) for name, count in correct_counts.items()}


def train_model(loader: DataLoader, is_adversarial: bool) -> nn.Module:
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(3 * 16 * 16), nn.Linear(3 * 16 * 16, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    attack = physpatch.PGD(model, eps=EPSILON, steps=3, random_start=True)
    for _ in range(10):
        for images, labels in loader:
            inputs = attack(images, labels) if is_adversarial else images
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    return model


def create_loader(image_count: int) -> DataLoader:
    """Return noise whose class adds a faint tint to the image, and a strong one to a corner."""
    labels = torch.arange(image_count) % 2
    signs = (2 * labels - 1).view(-1, 1, 1, 1)
    images = 0.5 + 0.05 * torch.randn(image_count, 3, 16, 16) + 0.01 * signs
    images[..., :2, :2] += 0.2 * signs
    return DataLoader(TensorDataset(images.clamp(0, 1), labels), batch_size=32)


def main() -> None:
    torch.manual_seed(0)
    train_loader, test_loader = create_loader(256), create_loader(64)
    for name, is_adversarial in ("standard", False), ("adversarial", True):
        accuracies = measure_accuracies(train_model(train_loader, is_adversarial), test_loader)
        print(
            f"{name} training:",
            ", ".join(f"{key} {value:.0%}" for key, value in accuracies.items()),
        )


if __name__ == "__main__":
    main()
