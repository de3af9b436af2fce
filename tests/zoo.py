"""Small models whose layers were worked out on paper. Names give no role away."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax import numpy as jnp


class Lambda(nn.Module):
    """A module from a function `(module, *inputs) -> outputs`."""

    function: Callable

    @nn.compact
    def __call__(self, *inputs, **kwargs):
        return self.function(self, *inputs, **kwargs)


def module(function):
    return Lambda(function)


def mlp(depth=3, width=32, activation=nn.relu, classes=10, **options):
    def run(_, x):
        for _ in range(depth - 1):
            x = activation(nn.Dense(width, **options)(x))
        return nn.Dense(classes, **options)(x)

    return module(run)


def residual_mlp(blocks=3, width=32, gate=None):
    def run(self, x):
        x = nn.Dense(width)(x)
        for i in range(blocks):
            y = nn.Dense(width)(nn.relu(nn.Dense(width)(x)))
            x = x + (y if gate is None else y * self.param(f"g{i}", gate, ()))
        return nn.Dense(10)(x)

    return module(run)


@module
def resnet(_, x, train=True):
    def norm(x):
        return nn.BatchNorm(use_running_average=not train)(x)

    x = nn.relu(norm(nn.Conv(8, (3, 3))(x)))
    for width, stride in ((8, 1), (16, 2)):
        y = nn.relu(norm(nn.Conv(width, (3, 3), stride, use_bias=False)(x)))
        y = norm(nn.Conv(width, (3, 3), use_bias=False)(y))
        if stride > 1:
            x = norm(nn.Conv(width, (1, 1), stride, use_bias=False)(x))
        x = nn.relu(x + y)
    return nn.Dense(10)(x.mean((1, 2)))


@module
def preactivation_resnet(_, x):
    x = nn.Conv(8, (3, 3))(x)
    for width in (8, 16):
        h = nn.relu(nn.GroupNorm(2)(x))
        y = nn.Conv(width, (3, 3))(nn.relu(nn.GroupNorm(2)(nn.Conv(width, (3, 3))(h))))
        x = y + (x if width == 8 else nn.Conv(width, (1, 1))(h))
    return nn.Dense(10)(nn.relu(x).mean((1, 2)))


@module
def depthwise(self, x):
    x = nn.Conv(8, (1, 1))(x)
    y = nn.relu6(nn.Conv(32, (1, 1))(x))
    y = nn.silu(nn.Conv(32, (3, 3), feature_group_count=32)(y))
    gate = nn.sigmoid(nn.Dense(32)(nn.relu(nn.Dense(4)(y.mean((1, 2))))))
    y = nn.Conv(8, (1, 1))(y * gate[:, None, None])
    return x + y * self.param("gamma", nn.initializers.constant(1e-5), (8,))


@module
def unet(_, x, time):
    time = nn.silu(nn.Dense(4)(time))

    def block(x):
        y = nn.Conv(x.shape[-1], (3, 3))(x) + nn.Dense(x.shape[-1])(time)[:, None, None]
        return x + nn.Conv(x.shape[-1], (3, 3))(nn.silu(y))

    top = block(nn.Conv(16, (3, 3))(x))
    bottom = block(nn.Conv(64, (3, 3))(nn.max_pool(top, (2, 2), (2, 2))))
    up = nn.relu(nn.ConvTranspose(16, (4, 4), (2, 2))(bottom))
    return nn.Conv(2, (1, 1))(jnp.concatenate([up, top], axis=-1))


def encoder_block(x, train=False, mask=None):
    attention = nn.MultiHeadDotProductAttention(4, dropout_rate=0.1, deterministic=not train)
    x = x + attention(nn.LayerNorm()(x), mask=mask)
    y = nn.Dropout(0.1)(nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x))), not train)
    return x + nn.Dropout(0.1)(nn.Dense(x.shape[-1])(y), not train)


@module
def vit(self, x, train=True):
    x = nn.Conv(32, (4, 4), 4)(x).reshape(len(x), -1, 32)
    x = x + self.param("position", nn.initializers.normal(0.02), (1, x.shape[1], 32))
    token = self.param("token", nn.initializers.normal(0.5), (1, 1, 32))
    x = jnp.concatenate([jnp.broadcast_to(token, (len(x), 1, 32)), x], axis=1)
    return nn.Dense(10)(nn.LayerNorm()(encoder_block(x, train))[:, 0])


def gpt(blocks=2, width=32, vocabulary=100):
    def run(_, tokens):
        embed = nn.Embed(vocabulary, width)
        x = embed(tokens) + nn.Embed(64, width)(jnp.arange(tokens.shape[1]))
        for _ in range(blocks):
            x = encoder_block(x, mask=nn.make_causal_mask(tokens))
        return embed.attend(nn.LayerNorm()(x))

    return module(run)


def rotate(x):
    angle = jnp.arange(x.shape[1])[:, None, None] * jnp.linspace(0.1, 1, x.shape[-1] // 2)
    a, b = jnp.split(x, 2, axis=-1)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


class FusedBlock(nn.Module):
    """Query, key and value are interleaved head by head, in the order value, query, key."""

    @nn.compact
    def __call__(self, x, _):
        fused = nn.Dense(96)(nn.RMSNorm()(x)).reshape(*x.shape[:2], 4, 24)
        v, q, k = jnp.split(fused, 3, axis=-1)
        x = x + nn.Dense(32)(jax.nn.dot_product_attention(rotate(q), rotate(k), v).reshape(x.shape))
        gate, up = jnp.split(nn.Dense(128)(nn.RMSNorm()(x)), 2, axis=-1)
        return x + nn.Dense(32)(nn.silu(gate) * up), None


def scanned(block: Any, length):
    return nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, length=length)()


@module
def scanned_transformer(_, x):
    return nn.Dense(10)(scanned(nn.remat(FusedBlock), 4)(nn.Dense(32)(x), None)[0])


def scanned_mlp(length=4, width=32, activation=nn.relu):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return activation(nn.Dense(width)(x)), None

    def run(_, x):
        return nn.Dense(10)(scanned(Step, length)(activation(nn.Dense(width)(x)), None)[0])

    return module(run)


@module
def scan_first(self, x):
    kernels = self.param("kernels", nn.initializers.lecun_normal(), (20, 32, 32))
    return nn.Dense(10)(jax.lax.scan(lambda x, w: (nn.relu(x @ w), None), x, kernels)[0])


@module
def mixture(self, x):
    x = nn.Dense(64)(x)
    shares = nn.softmax(nn.Dense(8)(x))
    up = self.param("a", nn.initializers.lecun_normal(), (8, 64, 32))
    down = self.param("b", nn.initializers.lecun_normal(), (8, 32, 64))
    hidden = nn.relu(jnp.einsum("ebd,edf->ebf", jnp.broadcast_to(x, (8, *x.shape)), up))
    x = x + jnp.einsum("be,ebd->bd", shares, jnp.einsum("ebf,efd->ebd", hidden, down))
    return nn.Dense(10)(x)


def recurrent(cell):
    return module(lambda _, x: nn.Dense(10)(nn.RNN(cell(16))(x)[:, -1]))


IMAGES, SEQUENCES, TOKENS = (2, 8, 8, 3), (2, 5, 12), jnp.arange(10).reshape(2, 5)


def _noise(*shape):
    return np.random.default_rng(0).standard_normal((16, *shape), "f")


ALL = {
    "mlp": (mlp(), [_noise(12)]),
    "resnet": (resnet, [_noise(*IMAGES[1:])]),
    "preactivation": (preactivation_resnet, [_noise(*IMAGES[1:])]),
    "depthwise": (depthwise, [_noise(*IMAGES[1:])]),
    "unet": (unet, [_noise(*IMAGES[1:]), _noise(1)]),
    "vit": (vit, [_noise(*IMAGES[1:])]),
    "gpt": (gpt(), [np.arange(80).reshape(16, 5)]),
    "scanned transformer": (scanned_transformer, [_noise(*SEQUENCES[1:])]),
    "scanned mlp": (scanned_mlp(), [_noise(12)]),
    "scan first": (scan_first, [_noise(32)]),
    "mixture": (mixture, [_noise(12)]),
    "lstm": (recurrent(nn.OptimizedLSTMCell), [_noise(*SEQUENCES[1:])]),
    "gru": (recurrent(nn.GRUCell), [_noise(*SEQUENCES[1:])]),
}
"""Each model with a batch for it."""
