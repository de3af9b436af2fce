"""Random models, each written in several ways. All must get the same layers and the same plan."""

import dataclasses
import functools
import itertools

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import lax, numpy as jnp

import jinit
from jinit import recipes

BATCH, LENGTH, CHANNELS, CLASSES = 2, 5, 3, 7
FACTS = (
    "path",
    "kind",
    "fan_in",
    "fan_out",
    "bias",
    "norm",
    "role",
    "closes_residual",
    "branch_depth",
)


@dataclasses.dataclass(frozen=True)
class Spelling:
    einsum: bool = False
    transposed: bool = False
    channels_first: bool = False
    stack: str = "unrolled"
    batch: str = "vmap"
    order: tuple = (0, 1, 2)
    """Of the factors in each product of three."""

    @classmethod
    def draw(cls, generator):
        einsum, transposed, channels_first = (generator.random(3) < 0.5).tolist()
        return cls(
            einsum=einsum,
            transposed=transposed,
            channels_first=channels_first,
            stack=str(generator.choice(["unrolled", "scan", "fori_loop"])),
            batch=str(generator.choice(["vmap", "lax.map", "python"])),
            order=tuple(generator.permutation(3).tolist()),
        )


class Writer:
    """Writes layers for one example of shape (positions, channels), or the other way round."""

    def __init__(self, spelling, get):
        self.spelling, self.get = spelling, get
        self.axis = 0 if spelling.channels_first else 1

    def multiply(self, *factors):
        return functools.reduce(jnp.multiply, [factors[i] for i in self.spelling.order])

    def vector(self, name, size):
        return jnp.expand_dims(self.get(name, (size,)), 1 - self.axis)

    def dense(self, name, x, width, factor=1.0):
        shape = x.shape[self.axis], width
        if self.spelling.transposed:
            kernel = self.get(name, shape[::-1]).T
        else:
            kernel = self.get(name, shape)
        if factor != 1:
            kernel = self.multiply(kernel, 2 * factor, 0.5)
        if self.spelling.einsum:
            y = jnp.einsum("ip,io->op" if self.axis == 0 else "pi,io->po", x, kernel)
        else:
            y = kernel.T @ x if self.axis == 0 else x @ kernel
        return y + self.vector(f"{name} bias", width)

    def conv(self, name, x, width):
        signal = "NCW" if self.axis == 0 else "NWC"
        order, shape = "WIO", (3, x.shape[self.axis], width)
        if self.spelling.transposed:
            order, shape = "OIW", shape[::-1]
        axes = signal, order, signal
        y = lax.conv_general_dilated(x[None], self.get(name, shape), [1], "SAME", None, None, axes)
        return y[0] + self.vector(f"{name} bias", width)

    def norm(self, name, x):
        inverse = lax.rsqrt(x.var(self.axis, keepdims=True) + 1e-6)
        scale = self.vector(name, x.shape[self.axis])
        return self.multiply(x - x.mean(self.axis, keepdims=True), inverse, scale)

    def attention(self, name, x, width):
        q, k, v = (self.dense(f"{name} {part}", x, width) for part in "qkv")
        if self.axis == 0:
            mixed = v @ nn.softmax(k.T @ q / width**0.5, axis=0)
        else:
            mixed = nn.softmax(q / width**0.5 @ k.T) @ v
        return self.dense(f"{name} o", mixed, width)


def draw_block(generator, width):
    """A function `(writer, name, x) -> x`."""
    activation = [nn.relu, nn.gelu, jnp.tanh, nn.silu][generator.integers(4)]
    weight_factor, branch_factor = generator.choice([1.0, 0.25, 3.0], 2).tolist()
    has_norm = generator.random() < 0.5

    def plain(write, name, x):
        return activation(write.dense(name, x, width, weight_factor))

    def convolution(write, name, x):
        y = write.conv(name, x, width)
        return activation(write.norm(f"{name} norm", y) if has_norm else y)

    def feed_forward(write, name, x):
        y = write.norm(f"{name} norm", x) if has_norm else x
        y = write.dense(f"{name} down", activation(write.dense(name, y, 2 * width)), width)
        return x + write.multiply(y, write.vector(f"{name} gate", width), branch_factor)

    def attention(write, name, x):
        x = write.attention(name, x, width) * branch_factor + x
        return write.norm(f"{name} norm", x) if has_norm else x

    return [plain, plain, convolution, feed_forward, attention][generator.integers(5)]


def draw_model(seed):
    generator = np.random.default_rng(seed)
    width = int(generator.choice([6, 8]))
    counts = generator.integers(1, 4, generator.integers(1, 4)).tolist()
    stages = [(draw_block(generator, width), count) for count in counts]
    flattens = generator.random() < 0.5

    def example(get, x, spelling):
        write = Writer(spelling, get)
        x = nn.relu(write.conv("stem", x.T if spelling.channels_first else x, width))
        for number, (block, count) in enumerate(stages):
            x = repeat(functools.partial(block, name=f"stage {number}"), count, x, get, spelling)
        x = x.ravel() if flattens else x.mean(1 - write.axis)
        return x @ get("head", (len(x), CLASSES))

    def model(get, x, spelling):
        one = functools.partial(example, get, spelling=spelling)
        if spelling.batch == "python":
            return jnp.stack([one(row) for row in x])
        return jax.vmap(one)(x) if spelling.batch == "vmap" else lax.map(one, x)

    return model


def repeat(block, count, x, get, spelling):
    def step(i, x):
        return block(Writer(spelling, lambda name, shape: get(name, (count, *shape))[i]), x=x)

    if spelling.stack == "unrolled" or count == 1:
        return functools.reduce(lambda x, i: step(i, x), range(count), x)
    if spelling.stack == "fori_loop":
        return lax.fori_loop(0, count, step, x)

    def scanned(x, weights):
        return block(Writer(spelling, lambda name, _: weights[name]), x=x), None

    shapes = shapes_of(lambda get: block(Writer(spelling, get), x=x))
    return lax.scan(scanned, x, {name: get(name, (count, *shapes[name])) for name in shapes})[0]


def shapes_of(function):
    shapes = {}
    jax.eval_shape(lambda: function(lambda name, shape: jnp.zeros(shapes.setdefault(name, shape))))
    return shapes


def read(model, spelling):
    """The facts and the plans, with an entry for each slice of each leaf."""
    x = jnp.zeros((BATCH, LENGTH, CHANNELS))
    shapes = shapes_of(lambda get: model(get, x, spelling))
    params = {name: jax.ShapeDtypeStruct(shape, "f") for name, shape in shapes.items()}
    net = jinit.trace(lambda p, x: model(lambda name, _: p[name], x, spelling), x, params=params)
    assert (net.unplaced, net.unexamined) == ({}, ())

    layers = []
    for layer in net.layers:
        # After a branch, the next activation lies elsewhere for a loop's last iteration.
        activation = (
            None if layer.ends_branch or layer.kind in ("norm", "scale") else layer.activation
        )
        layers += [(activation, *(getattr(layer, name) for name in FACTS))] * layer.slices
    plans = []
    for recipe in (recipes.auto(), recipes.pytorch()):
        for path, assignments in jinit.plan(net, recipe).items():
            slices = [[repr(each.initializer)] * each.part.view.shape[0] for each in assignments]
            plans.append((path, list(itertools.chain(*slices))))
    return sorted(layers, key=str), plans, net.branches, net.attentions


@pytest.mark.parametrize("seed", range(30))
def test_all_spellings_read_alike(seed):
    model, generator = draw_model(seed), np.random.default_rng([seed, 1])
    plain = read(model, Spelling())
    for _ in range(3):
        spelling = Spelling.draw(generator)
        assert read(model, spelling) == plain, spelling
