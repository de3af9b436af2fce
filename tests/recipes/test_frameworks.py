"""Ported starts, and the table of equivalents, against the real PyTorch and Keras."""

import os

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from jax import numpy as jnp
from scipy import stats

import jinit
from jinit import recipes
from tests import zoo

os.environ["KERAS_BACKEND"] = "jax"


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture
def keras():
    module = pytest.importorskip("keras")
    module.utils.set_random_seed(0)
    return module


def assert_same_law(ours, theirs):
    theirs = theirs.detach() if hasattr(theirs, "detach") else getattr(theirs, "value", theirs)
    assert stats.ks_2samp(np.ravel(ours), np.ravel(theirs)).pvalue > 1e-5


def leaves(model, shape, recipe, dtype=float):
    net = jinit.trace(model, jnp.zeros(shape, dtype))
    return flatten_dict(jinit.init(jax.random.key(0), net, recipe)["params"], sep="/")


IMAGE, SEQUENCE = (1, 4, 4, 32), (1, 3, 64)
LSTM = zoo.module(lambda _, x: nn.RNN(nn.LSTMCell(128))(x))


@pytest.mark.parametrize(
    ("model", "shape", "name", "args", "pairs"),
    [
        (nn.Dense(1024), (1, 32), "Linear", (32, 1024), {"kernel": "weight", "bias": "bias"}),
        (
            nn.Conv(512, (3, 3), feature_group_count=4),
            IMAGE,
            "Conv2d",
            (32, 512, 3, 1, 0, 1, 4),
            {"kernel": "weight", "bias": "bias"},
        ),
        (
            nn.ConvTranspose(128, (4, 4), (2, 2)),
            IMAGE,
            "ConvTranspose2d",
            (32, 128, 4, 2),
            {"kernel": "weight", "bias": "bias"},
        ),
        (
            nn.MultiHeadAttention(4),
            SEQUENCE,
            "MultiheadAttention",
            (64, 4),
            {
                "query/kernel": "in_proj_weight",
                "value/bias": "in_proj_bias",
                "out/kernel": "out_proj.weight",
                "out/bias": "out_proj.bias",
            },
        ),
        (
            LSTM,
            SEQUENCE,
            "LSTM",
            (64, 128),
            {
                "LSTMCell_0/ii/kernel": "weight_ih_l0",
                "LSTMCell_0/hf/kernel": "weight_hh_l0",
                "LSTMCell_0/hf/bias": "bias_hh_l0",
            },
        ),
        (nn.Embed(64, 64), (3,), "Embedding", (64, 64), {"embedding": "weight"}),
    ],
)
def test_pytorch_layers(model, shape, name, args, pairs, torch):
    ours = leaves(model, shape, recipes.pytorch(), int if name == "Embedding" else float)
    theirs = getattr(torch.nn, name)(*args).state_dict()
    for path, other in pairs.items():
        assert_same_law(ours[path], theirs[other])


@pytest.mark.parametrize(
    ("model", "shape", "name", "args", "pairs"),
    [
        (nn.Dense(256), (1, 32), "Dense", (256,), {"kernel": 0, "bias": 1}),
        (nn.Conv(64, (3, 3), 2), IMAGE, "Conv2D", (64, 3, 2), {"kernel": 0}),
        (nn.ConvTranspose(64, (4, 4), (2, 2)), IMAGE, "Conv2DTranspose", (64, 4, 2), {"kernel": 0}),
        (LSTM, SEQUENCE, "LSTM", (128,), {"LSTMCell_0/ii/kernel": 0, "LSTMCell_0/hf/kernel": 1}),
        (nn.Embed(64, 64), (3,), "Embedding", (64, 64), {"embedding": 0}),
    ],
)
def test_keras_layers(model, shape, name, args, pairs, keras):
    ours = leaves(model, shape, recipes.keras(), int if name == "Embedding" else float)
    theirs = getattr(keras.layers, name)(*args)
    theirs.build(shape)
    for path, position in pairs.items():
        assert_same_law(ours[path], theirs.weights[position])


def test_keras_attention_and_forget_gate(keras):
    theirs = keras.layers.MultiHeadAttention(4, 16)
    theirs.build(SEQUENCE, SEQUENCE)
    ours = leaves(nn.MultiHeadAttention(4), SEQUENCE, recipes.keras())
    assert_same_law(ours["query/kernel"], theirs.weights[0])
    assert_same_law(ours["out/kernel"], theirs.weights[6])
    biases = {k for k, x in leaves(LSTM, SEQUENCE, recipes.keras()).items() if np.all(x == 1)}
    assert biases == {"LSTMCell_0/hf/bias"}


class TwoCells(nn.RNNCellBase):
    cell: type
    num_feature_axes = 1

    @nn.compact
    def __call__(self, states, x):
        first, x = self.cell(32)(states[0], x)
        second, x = self.cell(32)(states[1], x)
        return (first, second), x

    @nn.nowrap
    def initialize_carry(self, key, shape):
        return ((jnp.zeros((1, 32)),) * 2,) * 2


def stacked_cells(cell, unrolled):
    def run(_, x):
        cells = TwoCells(cell)
        if not unrolled:
            return nn.RNN(cells)(x)
        states = cells.initialize_carry(None, None)
        for time in range(x.shape[1]):
            states, y = cells(states, x[:, time])
        return y

    return zoo.module(run)


@pytest.mark.parametrize("unrolled", [False, True])
@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.OptimizedLSTMCell])
def test_stacked_cells(cell, unrolled, torch, keras):
    model = stacked_cells(cell, unrolled)
    for path, ours in leaves(model, SEQUENCE, recipes.pytorch()).items():
        if path.endswith("kernel"):
            assert_same_law(ours, torch.nn.LSTM(len(ours), 32).weight_ih_l0)
    for path, ours in leaves(model, SEQUENCE, recipes.keras()).items():
        gate, name = path.split("/")[-2:]
        if name == "bias":
            assert np.all(ours == (gate == "hf"))
        else:
            theirs = keras.layers.LSTMCell(32)
            theirs.build((1, len(ours)))
            assert_same_law(ours, theirs.recurrent_kernel if gate[0] == "h" else theirs.kernel)


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("LSTM", {"units": 32}, SEQUENCE),
        ("LSTM", {"units": 32, "unroll": True}, SEQUENCE),
        ("GRU", {"units": 32}, SEQUENCE),
        ("ConvLSTM2D", {"filters": 8, "kernel_size": 3, "padding": "same"}, (1, 3, 4, 4, 6)),
        ("DepthwiseConv2D", {"kernel_size": 3, "depth_multiplier": 8}, IMAGE),
        ("PReLU", {}, (1, 64)),
    ],
)
def test_keras_own_layers_start_as_they_did(name, options, shape, keras, key):
    layer = getattr(keras.layers, name)(**options)
    layer.build(shape)
    own = [variable.value for variable in layer.trainable_variables]
    state = [variable.value for variable in layer.non_trainable_variables]

    def apply(params, x):
        return layer.stateless_call(params, state, x)[0]

    net = jinit.trace(apply, jnp.ones(shape), params=jax.eval_shape(lambda: own))
    for ours, theirs in zip(jinit.init(key, net, recipes.keras()), own, strict=True):
        if len(np.unique(theirs)) <= 2:
            np.testing.assert_array_equal(ours, theirs)
        else:
            assert_same_law(ours, theirs)


def test_pytorch_prelu_and_transposed_convolution_of_stride_1(torch):
    model = zoo.module(lambda _, x: nn.PReLU()(nn.ConvTranspose(128, (3, 3))(x)))
    ours = leaves(model, IMAGE, recipes.pytorch())
    assert_same_law(ours["ConvTranspose_0/kernel"], torch.nn.ConvTranspose2d(32, 128, 3).weight)
    assert ours["PReLU_0/negative_slope"] == torch.nn.PReLU().weight.item()


KERNEL = (3, 3, 32, 96)


@pytest.mark.parametrize(
    ("ours", "name", "args"),
    [
        (jinit.uniform(minval=-1, maxval=2), "uniform_", (-1, 2)),
        (jinit.normal(0.5, mean=1), "normal_", (1, 0.5)),
        (
            jinit.truncated_normal(0.5, lower=-0.4 / 0.5, upper=1 / 0.5),
            "trunc_normal_",
            (0, 0.5, -0.4, 1),
        ),
        (jinit.xavier_uniform(gain=2), "xavier_uniform_", (2,)),
        (jinit.xavier_normal(gain=2, truncated=False), "xavier_normal_", (2,)),
        (jinit.he_uniform(negative_slope=0.5), "kaiming_uniform_", (0.5,)),
        (jinit.classic_uniform(), "kaiming_uniform_", (5**0.5,)),
        (jinit.he_normal(mode="fan_out", truncated=False), "kaiming_normal_", (0, "fan_out")),
        (
            jinit.lecun_normal(gain=jinit.pytorch_gain("tanh"), truncated=False),
            "kaiming_normal_",
            (0, "fan_in", "tanh"),
        ),
        (jinit.orthogonal(2), "orthogonal_", (2,)),
    ],
)
def test_pytorch_equivalents(ours, name, args, torch, key):
    theirs = getattr(torch.nn.init, name)(torch.empty(KERNEL[::-1]), *args)
    assert_same_law(ours(key, KERNEL), theirs)


def test_pytorch_structured_equivalents(torch, key):
    dirac = torch.nn.init.dirac_(torch.empty(8, 3, 3, 5), 2).permute(2, 3, 1, 0)
    np.testing.assert_array_equal(jinit.identity(groups=2)(key, (3, 5, 3, 8)), dirac)
    np.testing.assert_array_equal(
        jinit.identity()(key, (3, 5)), torch.nn.init.eye_(torch.empty(5, 3)).T
    )
    theirs = torch.nn.init.sparse_(torch.empty(200, 100), 0.9, 0.01).T
    ours = jinit.sparse(20, 0.01, in_axis=-1, out_axis=-2)(key, (100, 200))
    np.testing.assert_array_equal((ours != 0).sum(1), (theirs != 0).sum(1))
    assert_same_law(ours[ours != 0], theirs[theirs != 0])


@pytest.mark.parametrize(
    ("ours", "name", "args"),
    [
        (jinit.uniform(minval=-0.05, maxval=0.05), "RandomUniform", ()),
        (jinit.normal(0.05), "RandomNormal", ()),
        (jinit.truncated_normal(0.05), "TruncatedNormal", ()),
        (
            jinit.variance_scaling(3, "fan_avg", "normal"),
            "VarianceScaling",
            (3, "fan_avg", "untruncated_normal"),
        ),
        (
            jinit.variance_scaling(3, "fan_out", "truncated_normal"),
            "VarianceScaling",
            (3, "fan_out", "normal"),
        ),
        (jinit.orthogonal(2), "Orthogonal", (2,)),
        *(
            (getattr(jinit, f"{author}_{law}")(), f"{author.title()}{law.title()}", ())
            for author in ("glorot", "he", "lecun")
            for law in ("normal", "uniform")
        ),
    ],
)
def test_keras_equivalents(ours, name, args, keras, key):
    assert_same_law(ours(key, KERNEL), getattr(keras.initializers, name)(*args)(KERNEL))
