"""Today's architectures at toy sizes, as people write them. Names give no role away."""

import flax.linen as nn
import jax
import numpy as np
from jax import numpy as jnp

from tests.zoo import module

WIDTH, HEADS, VOCABULARY = 32, 4, 50
normal = nn.initializers.normal(0.02)


def linear(width, x):
    return nn.Dense(width, use_bias=False)(x)


def split_heads(x, heads=HEADS):
    return x.reshape(*x.shape[:2], heads, -1)


def angles(x, positions=None):
    positions = jnp.arange(x.shape[1]) if positions is None else positions
    return positions[..., None, None] * jnp.linspace(0.1, 1, x.shape[-1] // 2)


def rotate_halves(x, positions=None):
    angle = jnp.tile(angles(x, positions), 2)
    first, second = jnp.split(x, 2, axis=-1)
    return x * jnp.cos(angle) + jnp.concatenate([-second, first], axis=-1) * jnp.sin(angle)


def rotate_pairs(x):
    even, odd, angle = x[..., 0::2], x[..., 1::2], angles(x)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], axis=-1).reshape(x.shape)


def rotate_complex(x):
    pairs = x.reshape(*x.shape[:-1], -1, 2)
    turned = jax.lax.complex(pairs[..., 0], pairs[..., 1]) * jnp.exp(1j * angles(x))
    return jnp.stack([turned.real, turned.imag], axis=-1).reshape(x.shape)


def rotate_part(x):
    return jnp.concatenate([rotate_halves(x[..., :4]), x[..., 4:]], axis=-1)


def attend(query, key, value, adjust=lambda scores: scores):
    repeats = query.shape[2] // key.shape[2]
    key, value = (jnp.repeat(each, repeats, axis=2) for each in (key, value))
    shares = nn.softmax(adjust(jnp.einsum("bqhd,bkhd->bhqk", query, key)))
    return jnp.einsum("bhqk,bkhd->bqhd", shares, value).reshape(*query.shape[:2], -1)


def causal(scores):
    return jnp.where(jnp.tri(scores.shape[-1], dtype=bool), scores / 8**0.5, -1e9)


def self_attention(x, rotate=rotate_halves, adjust=causal):
    query = rotate(split_heads(linear(WIDTH, x)))
    key = rotate(split_heads(linear(WIDTH // 2, x), HEADS // 2))
    value = split_heads(linear(WIDTH // 2, x), HEADS // 2)
    return linear(WIDTH, attend(query, key, value, adjust))


def gated_mlp(x, activation=nn.silu):
    return linear(WIDTH, activation(linear(64, x)) * linear(64, x))


@module
def llama(_, tokens):
    x = nn.Embed(VOCABULARY, WIDTH)(tokens)
    for _ in range(2):
        x += self_attention(nn.RMSNorm()(x))
        x += gated_mlp(nn.RMSNorm()(x))
    return linear(VOCABULARY, nn.RMSNorm()(x))


class OffsetNorm(nn.Module):
    @nn.compact
    def __call__(self, x):
        w = self.param("w", nn.initializers.zeros, x.shape[-1:])
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6) * (1 + w)


@module
def gemma(_, tokens):
    embed = nn.Embed(VOCABULARY, WIDTH)
    x = embed(tokens) * jnp.sqrt(WIDTH)
    for _ in range(2):
        capped = self_attention(OffsetNorm()(x), adjust=lambda s: causal(50 * jnp.tanh(s / 50)))
        x += OffsetNorm()(capped)
        x += OffsetNorm()(gated_mlp(OffsetNorm()(x), nn.gelu))
    return 30 * jnp.tanh(embed.attend(OffsetNorm()(x)) / 30)


@module
def t5(_, tokens):
    """An encoder and a decoder of one block each, with masks that are added to the scores."""
    embed, positions = nn.Embed(VOCABULARY, WIDTH), jnp.arange(tokens.shape[1])
    offsets = nn.Embed(8, HEADS)(jnp.clip(positions[:, None] - positions, -4, 3) + 4)
    mask = jnp.where(tokens > 0, 0.0, -1e9)[:, None, None]

    def attention(x, memory, bias):
        parts = (split_heads(linear(WIDTH, source)) for source in (x, memory, memory))
        return linear(WIDTH, attend(*parts, lambda scores: scores + bias))

    def block(x, memory=None):
        normed = nn.RMSNorm()(x)
        x += attention(normed, normed, mask + offsets.transpose(2, 0, 1))
        if memory is not None:
            x += attention(nn.RMSNorm()(x), memory, mask)
        return nn.RMSNorm()(x + linear(WIDTH, nn.relu(linear(64, nn.RMSNorm()(x)))))

    memory = block(embed(tokens))
    return embed.attend(block(embed(tokens[:, ::-1]), memory) * WIDTH**-0.5)


def sparse_experts(dispatch):
    def gathered(x, chosen, up, down, bias):
        hidden = nn.relu(jnp.einsum("td,tkdf->tkf", x, up[chosen]) + bias[chosen])
        return jnp.einsum("tkf,tkfd->tkd", hidden, down[chosen])

    def ragged(x, chosen, up, down, bias):
        experts = chosen.ravel()
        order, sizes = jnp.argsort(experts), jnp.bincount(experts, length=len(up))
        hidden = nn.relu(jax.lax.ragged_dot(x[order // 2], up, sizes) + bias[experts[order]])
        results = jax.lax.ragged_dot(hidden, down, sizes)
        return results[jnp.argsort(order)].reshape(len(x), 2, -1)

    def run(self, x):
        x = nn.Dense(WIDTH)(x)
        normed = nn.LayerNorm()(x)
        scores, chosen = jax.lax.top_k(linear(6, normed), 2)
        up = self.param("a", normal, (6, WIDTH, 48))
        down = self.param("b", normal, (6, 48, WIDTH))
        bias = self.param("c", normal, (6, 48))
        results = {"gathered": gathered, "ragged": ragged}[dispatch](normed, chosen, up, down, bias)
        shared = linear(WIDTH, nn.relu(linear(48, normed)))
        return nn.Dense(10)(x + (results * nn.softmax(scores)[..., None]).sum(1) + shared)

    return module(run)


@module
def diffusion_transformer(self, x, time, label):
    """With adaLN-Zero: the condition sets a shift, a scale and a gate for each branch."""
    x = nn.Dense(WIDTH)(x) + self.param("table", normal, (1, x.shape[1], WIDTH))
    waves = jnp.concatenate([f(time * jnp.arange(4)) for f in (jnp.sin, jnp.cos)], axis=-1)
    condition = nn.Dense(WIDTH)(nn.silu(nn.Dense(WIDTH)(waves))) + nn.Embed(10, WIDTH)(label)

    def modulations(count):
        layer = nn.Dense(count * WIDTH, kernel_init=nn.initializers.zeros)
        return jnp.split(layer(nn.silu(condition))[:, None], count, axis=-1)

    def modulate(x, shift, scale):
        return nn.LayerNorm(use_bias=False, use_scale=False)(x) * (1 + scale) + shift

    for _ in range(2):
        first_shift, first_scale, first_gate, shift, scale, gate = modulations(6)
        x += first_gate * nn.MultiHeadAttention(HEADS)(modulate(x, first_shift, first_scale))
        x += gate * nn.Dense(WIDTH)(nn.gelu(nn.Dense(64)(modulate(x, shift, scale))))
    return nn.Dense(12)(modulate(x, *modulations(2)))


@module
def diffusion_unet(_, x, time):
    """With scale-and-shift conditioning, attention at the bottom, and a long skip."""
    time = nn.silu(nn.Dense(16)(time))

    def block(x, width):
        y = nn.Conv(width, (3, 3))(nn.silu(nn.GroupNorm(4)(x)))
        scale, shift = jnp.split(nn.Dense(2 * width)(time)[:, None, None], 2, axis=-1)
        y = nn.Conv(width, (3, 3))(nn.silu(nn.GroupNorm(4)(y) * (1 + scale) + shift))
        return y + (x if x.shape[-1] == width else nn.Conv(width, (1, 1))(x))

    top = block(nn.Conv(8, (3, 3))(x), 8)
    x = block(nn.Conv(8, (3, 3), 2)(top), 16)
    tokens = nn.GroupNorm(4)(x).reshape(len(x), -1, 16)
    x += nn.MultiHeadAttention(2)(tokens).reshape(x.shape)
    x = jax.image.resize(x, (*top.shape[:-1], 16), "nearest")
    return nn.Conv(3, (3, 3))(nn.silu(block(jnp.concatenate([x, top], axis=-1), 8)))


@module
def state_space(self, x):
    """One selective block, as in Mamba."""
    stream = nn.Dense(WIDTH)(x)
    x, gate = jnp.split(linear(128, nn.RMSNorm()(stream)), 2, axis=-1)
    x = nn.silu(nn.Conv(64, (4,), padding="CAUSAL", feature_group_count=64)(x))
    step, write, read = jnp.split(linear(2 + 4 + 4, x), [2, 6], axis=-1)
    step = nn.softplus(nn.Dense(64)(step))
    rates = -jnp.exp(self.param("a", lambda _: jnp.log(jnp.tile(jnp.arange(1.0, 5), (64, 1)))))

    def advance(state, now):
        x, step, write, read = now
        state = jnp.exp(step[..., None] * rates) * state + (step * x)[..., None] * write[:, None]
        return state, jnp.einsum("bdn,bn->bd", state, read)

    sequences = [each.swapaxes(0, 1) for each in (x, step, write, read)]
    _, y = jax.lax.scan(advance, jnp.zeros((len(x), 64, 4)), sequences)
    y = y.swapaxes(0, 1) + x * self.param("d", nn.initializers.ones, (64,))
    return nn.Dense(10)(stream + linear(WIDTH, y * nn.silu(gate)))


@module
def graph_network(_, nodes, senders, receivers):
    nodes = nn.Dense(WIDTH)(nodes)
    for _ in range(2):
        pairs = jnp.concatenate([nodes[senders], nodes[receivers]], axis=-1)
        received = jax.ops.segment_sum(nn.relu(nn.Dense(24)(pairs)), receivers, len(nodes))
        nodes += nn.Dense(WIDTH)(received)
    return nn.Dense(10)(nodes)


@module
def coupling_flow(_, x):
    log_determinant = 0.0
    for _ in range(2):
        kept, changed = jnp.split(x, 2, axis=-1)
        log_scale, shift = jnp.split(nn.Dense(12)(nn.relu(nn.Dense(WIDTH)(kept))), 2, axis=-1)
        x = jnp.concatenate([changed * jnp.exp(jnp.tanh(log_scale)) + shift, kept], axis=-1)
        log_determinant += jnp.tanh(log_scale).sum(-1)
    return x, log_determinant


def lora(merged):
    def run(self, x):
        def adapted(name, x, width):
            kernel = self.param(f"{name}0", normal, (x.shape[-1], width))
            down = self.param(f"{name}1", normal, (x.shape[-1], 2))
            up = self.param(f"{name}2", nn.initializers.zeros, (2, width))
            bias = self.param(f"{name}3", nn.initializers.zeros, (width,))
            if merged:
                return x @ (kernel + 4 * down @ up) + bias
            return 4 * (x @ down @ up) + x @ kernel + bias

        x = nn.Dense(WIDTH)(x)
        query, value = (split_heads(adapted(name, x, WIDTH)) for name in "ab")
        x += linear(WIDTH, attend(query, split_heads(linear(WIDTH, x)), value))
        return adapted("c", x, 10)

    return module(run)


def _noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f")


TOKENS = np.arange(96).reshape(16, 6) % VOCABULARY
SEQUENCES, ROWS, EDGES = _noise(16, 6, 12), _noise(16, 12), np.arange(40)

ALL = {
    "llama": (llama, [TOKENS]),
    "gemma": (gemma, [TOKENS]),
    "t5": (t5, [TOKENS]),
    "gathered experts": (sparse_experts("gathered"), [ROWS]),
    "ragged experts": (sparse_experts("ragged"), [ROWS]),
    "diffusion transformer": (
        diffusion_transformer,
        [SEQUENCES, _noise(16, 1), np.arange(16) % 10],
    ),
    "diffusion unet": (diffusion_unet, [_noise(16, 8, 8, 3), _noise(16, 1)]),
    "state space": (state_space, [SEQUENCES]),
    "graph network": (graph_network, [ROWS, EDGES % 16, EDGES * 7 % 16]),
    "coupling flow": (coupling_flow, [ROWS]),
    "lora": (lora(merged=False), [SEQUENCES]),
    "merged lora": (lora(merged=True), [SEQUENCES]),
}
"""Each model with a batch for it."""
