"""Two small classifiers for the 43 GTSRB traffic signs at 48 px, and their training."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.datasets import ImageFolder
from torchvision.models.resnet import BasicBlock
from torchvision.transforms import ToTensor

CLASS_COUNT = 43
INPUT_PX = 48
TRAINING_STEPS = 1200
BATCH_SIZE = 32
MAX_SHIFT_PX = 3


def create_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


def create_cnn() -> nn.Module:
    """Return four convolutions, each followed by max pooling, and a linear layer."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in (3, 16), (16, 32), (32, 64), (64, 128):
        layers += [create_conv_block(in_channels, out_channels), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 3 * 3, CLASS_COUNT))


def create_resnet() -> nn.Module:
    """Return a strided stem, two residual blocks, average pooling and a linear layer."""
    layers = [create_conv_block(3, 24, stride=2)]
    for in_channels, out_channels in (24, 48), (48, 96):
        shortcut = nn.Conv2d(in_channels, out_channels, 1, stride=2)
        layers.append(BasicBlock(in_channels, out_channels, stride=2, downsample=shortcut))
    return nn.Sequential(*layers, nn.AvgPool2d(2), nn.Flatten(), nn.Linear(96 * 3 * 3, CLASS_COUNT))


ARCHITECTURES = {"CNN": create_cnn, "ResNet": create_resnet}


def read_split(directory: Path) -> tuple[Tensor, Tensor]:
    """Return the `(N, 3, 48, 48)` images and the `(N,)` labels of an ImageFolder."""
    images, labels = zip(*ImageFolder(directory, ToTensor()), strict=True)
    return torch.stack(images), torch.tensor(labels)


def train_classifier(architecture: str, images: Tensor, labels: Tensor, seed: int) -> nn.Module:
    """Train from scratch, with random shifts and exposure."""
    torch.manual_seed(seed)
    network = ARCHITECTURES[architecture]().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.004, total_steps=TRAINING_STEPS)
    for _ in range(TRAINING_STEPS):
        indices = torch.randint(len(images), (BATCH_SIZE,))
        shifts = torch.randint(-MAX_SHIFT_PX, MAX_SHIFT_PX + 1, (2,)).tolist()
        exposures = torch.empty(BATCH_SIZE, 1, 1, 1).uniform_(0.7, 1.3)
        batch = (exposures * images[indices].roll(shifts, (2, 3))).clamp(0, 1)
        optimizer.zero_grad()
        F.cross_entropy(network(batch), labels[indices]).backward()
        optimizer.step()
        schedule.step()
    return network.eval()
