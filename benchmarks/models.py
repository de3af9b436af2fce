"""The models that the experiments and the speed measurements share."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
from jax import Array, numpy as jnp


class MLP(nn.Module):
    """`depth` dense layers, of which the last is the head."""

    depth: int = 5
    width: int = 256
    activation: Callable[[Array], Array] = nn.relu
    norm: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = x.reshape(len(x), -1)
        for _ in range(self.depth - 1):
            x = nn.Dense(self.width)(x)
            x = self.activation(nn.LayerNorm()(x) if self.norm else x)
        return nn.Dense(10)(x)


class ResidualMLP(nn.Module):
    """Residual blocks of two dense layers, without normalization."""

    blocks: int = 100
    width: int = 128
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dense(self.width)(x.reshape(len(x), -1))
        for _ in range(self.blocks):
            hidden = self.activation(nn.Dense(self.width)(x))
            x = x + nn.Dense(self.width)(hidden)
        return nn.Dense(10)(x)


class ConvStack(nn.Module):
    """`depth` plain convolutions. The first takes strides of `stride`."""

    depth: int = 30
    width: int = 16
    stride: int = 1
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for layer in range(self.depth):
            x = self.activation(nn.Conv(self.width, (3, 3), 1 if layer else self.stride)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


class LeNet(nn.Module):
    """Two convolutions with pooling, and two dense layers."""

    width: int = 8

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in (self.width, 2 * self.width):
            x = nn.max_pool(nn.relu(nn.Conv(width, (3, 3))(x)), (2, 2), (2, 2))
        return nn.Dense(10)(nn.relu(nn.Dense(128)(x.reshape(len(x), -1))))


class ResNet(nn.Module):
    """A ResNet for 32 × 32 images: ResNet-18 by default, or ResNet-50 with `RESNET_50`.

    Without `norm`, each branch ends in a scalar multiplier, as Fixup and ReZero need.
    """

    width: int = 64
    stages: Sequence[int] = (2, 2, 2, 2)
    norm: bool = True
    bottleneck: bool = False
    imagenet: bool = False

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        def conv(x: Array, width: int, size: int, stride: int = 1) -> Array:
            x = nn.Conv(width, (size, size), stride, use_bias=not self.norm)(x)
            return nn.BatchNorm(not train, momentum=0.9)(x) if self.norm else x

        x = nn.relu(conv(x, self.width, *((7, 2) if self.imagenet else (3, 1))))
        if self.imagenet:
            x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate(self.stages):
            for block in range(blocks):
                width, stride = self.width << stage, 2 if stage and not block else 1
                if self.bottleneck:
                    y = nn.relu(conv(nn.relu(conv(x, width, 1)), width, 3, stride))
                    y = conv(y, 4 * width, 1)
                else:
                    y = conv(nn.relu(conv(x, width, 3, stride)), width, 3)
                if not self.norm:
                    y *= self.param(f"multiplier_{stage}_{block}", nn.initializers.ones, ())
                x = nn.relu(y + (x if x.shape == y.shape else conv(x, y.shape[-1], 1, stride)))
        return nn.Dense(1000 if self.imagenet else 10)(x.mean((1, 2)))


class Transformer(nn.Module):
    """A causal language model with its norms before each branch; GPT-2 small with `GPT2_SMALL`."""

    blocks: int = 4
    width: int = 64
    heads: int = 4
    vocabulary: int = 17
    context: int = 64
    tied: bool = True

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        embed = nn.Embed(self.vocabulary, self.width)
        x = embed(tokens) + nn.Embed(self.context, self.width)(jnp.arange(tokens.shape[1]))
        mask = nn.make_causal_mask(tokens)
        for _ in range(self.blocks):
            x = _block(x, self.heads, mask)
        x = nn.LayerNorm()(x)
        return embed.attend(x) if self.tied else nn.Dense(self.vocabulary)(x)


class PatchTransformer(nn.Module):
    """Classifies an image from four bands of it."""

    blocks: int = 2
    width: int = 32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = nn.Dense(self.width)(x.reshape(len(x), 4, -1))
        x = x + self.param("position", nn.initializers.normal(0.1), x.shape[1:])
        for _ in range(self.blocks):
            x = _block(x, heads=2)
        return nn.Dense(10)(nn.LayerNorm()(x).reshape(len(x), -1))


def _block(x: Array, heads: int, mask: Array | None = None) -> Array:
    x = x + nn.MultiHeadAttention(heads)(nn.LayerNorm()(x), mask=mask)
    hidden = nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x)))
    return x + nn.Dense(x.shape[-1])(hidden)


def nnx_imports() -> bool:
    """It does not with every pair of jax and flax."""
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError, TypeError):
        return False
    return True


RESNET_50: Any = functools.partial(ResNet, stages=(3, 4, 6, 3), bottleneck=True, imagenet=True)
GPT2_SMALL: Any = functools.partial(Transformer, 12, 768, 12, 50_257, 1024)
