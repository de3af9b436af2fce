"""PyTorch twins of the benchmark models, and the loop that a PyTorch user would write."""

import itertools

import numpy as np
import torch
from torch import Tensor, nn


def mlp(inputs: int, depth: int = 5, width: int = 256) -> nn.Module:
    sizes = itertools.pairwise([inputs, *[width] * (depth - 1)])
    hidden = [module for size in sizes for module in (nn.Linear(*size), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


def conv_stack(depth: int, width: int) -> nn.Module:
    sizes = itertools.pairwise([3, *[width] * depth])
    hidden = [module for a, b in sizes for module in (nn.Conv2d(a, b, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Flatten(), nn.Linear(32 * 32 * width, 10))


def resnet18(width: int) -> nn.Module:
    widths = [width << stage for stage in range(4) for _ in range(2)]
    blocks = [_Block(a, b) for a, b in itertools.pairwise([width, *widths])]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
    return nn.Sequential(_conv(3, width, 3), nn.ReLU(), *blocks, *head)


def images(x: np.ndarray) -> Tensor:
    """The channels-last layout is kept in memory, which is PyTorch's faster one on the CPU."""
    return torch.from_numpy(x).permute(0, 3, 1, 2)


def train(model: nn.Module, inputs: Tensor, labels: Tensor, steps: int, batch_size: int) -> None:
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in torch.randint(len(inputs), (steps, batch_size), device=inputs.device):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[batch]), labels[batch]).backward()
        optimizer.step()


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first, second = _conv(inputs, outputs, 3, stride), _conv(outputs, outputs, 3)
        self.branch = nn.Sequential(first, nn.ReLU(), second)
        self.skip = nn.Identity() if stride == 1 else _conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.skip(x))


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))
