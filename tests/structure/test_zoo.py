"""What `trace` finds in the zoo, against the answers that were worked out on paper."""

import flax.linen as nn
import pytest
from jax import numpy as jnp

import jinit
from tests import zoo


def facts(net, *names, kernels=True):
    layers = [x for x in net.layers if x.is_kernel or not kernels]
    return [tuple(getattr(layer, name) for name in names) for layer in layers]


def where(net, fact):
    return [layer.path.removeprefix("params/") for layer in net.layers if getattr(layer, fact)]


def test_mlp():
    net = jinit.trace(zoo.mlp(), jnp.ones((2, 5)))
    assert facts(net, "fan_in", "fan_out", "activation", "role", "bias") == [
        (5, 32, "relu", None, "params/Dense_0/bias"),
        (32, 32, "relu", None, "params/Dense_1/bias"),
        (32, 10, None, "head", "params/Dense_2/bias"),
    ]
    assert not net.unplaced


def test_post_activation_resnet():
    net = jinit.trace(zoo.resnet, jnp.ones(zoo.IMAGES))
    assert facts(net, "fan_in", "fan_out", "norm", "activation", "role") == [
        (27, 72, "batch", "relu", None),
        (72, 72, "batch", "relu", None),
        (72, 72, "batch", "relu", None),  # After the sum.
        (72, 36, "batch", "relu", None),
        (144, 144, "batch", "relu", None),
        (8, 4, "batch", "relu", "shortcut"),
        (16, 10, None, None, "head"),
    ]
    assert where(net, "closes_residual") == ["BatchNorm_2/scale", "BatchNorm_4/scale"]
    assert where(net, "ends_branch") == ["Conv_2/kernel", "Conv_4/kernel"]
    assert not net.unplaced


def test_running_statistics_give_the_same_layers():
    nets = [jinit.trace(zoo.resnet, jnp.ones(zoo.IMAGES), train=mode) for mode in (True, False)]
    first, second = (
        facts(x, "path", "kind", "norm", "closes_residual", kernels=False) for x in nets
    )
    assert first == second


def test_pre_activation_resnet():
    net = jinit.trace(zoo.preactivation_resnet, jnp.ones(zoo.IMAGES))
    assert where(net, "closes_residual") == ["Conv_1/kernel", "Conv_3/kernel"]
    assert [x.path for x in net.layers if x.role == "shortcut"] == ["params/Conv_5/kernel"]
    assert facts(net, "branch_depth") == [(0,), (2,), (2,), (2,), (2,), (0,), (0,)]


def test_depthwise_block():
    net = jinit.trace(zoo.depthwise, jnp.ones(zoo.IMAGES))
    assert facts(net, "fan_in", "fan_out", "activation")[1:5] == [
        (8, 32, "relu6"),
        (9, 9, "silu"),
        (32, 4, "relu"),
        (4, 32, "sigmoid"),
    ]
    assert where(net, "closes_residual") == ["gamma"]
    assert net.layers[-1].kind == "scale"


def test_unet():
    net = jinit.trace(zoo.unet, jnp.ones(zoo.IMAGES), jnp.ones((2, 1)))
    assert net.branches == 2
    assert where(net, "closes_residual") == ["Conv_2/kernel", "Conv_5/kernel"]
    assert facts(net, "fan_in", "fan_out", "transposed", "role")[-2:] == [
        (256, 256, True, None),
        (32, 2, False, "head"),
    ]


ENCODER = [
    ("query", 32, 32, None),
    ("key", 32, 32, None),
    ("value", 32, 32, None),
    ("attention_output", 32, 32, None),
    ("feed_forward", 32, 128, "gelu"),
    ("feed_forward", 128, 32, None),
]


def test_vit_with_dropout():
    net = jinit.trace(zoo.vit, jnp.ones(zoo.IMAGES))
    assert facts(net, "role", "fan_in", "fan_out", "activation") == [
        (None, 48, 32, None),
        *ENCODER,
        ("head", 32, 10, None),
    ]
    tables = [(layer.path, layer.role) for layer in net.layers if layer.kind == "table"]
    assert tables == [("params/position", "position"), ("params/token", "token")]
    assert not net.unplaced


def test_gpt_with_a_tied_head():
    net = jinit.trace(zoo.gpt(), zoo.TOKENS)
    assert facts(net, "role", "fan_in", "fan_out", "activation")[:-1] == 2 * ENCODER
    first, head = net.layers[0], net.layers[-1]
    assert (first.kind, first.ties) == ("embedding", ("dense (head)",))
    assert (head.path, head.fan_in, head.fan_out, head.ties) == (
        first.path,
        32,
        100,
        ("embedding",),
    )
    assert net.branches == 4


def test_scanned_transformer_with_fused_projections():
    net = jinit.trace(zoo.scanned_transformer, jnp.ones(zoo.SEQUENCES))
    assert facts(net, "role", "block", "stack", "fan_in", "fan_out", "activation")[1:-1] == [
        ("value", 0, (4,), 32, 32, None),
        ("query", 1, (4,), 32, 32, None),
        ("key", 2, (4,), 32, 32, None),
        ("attention_output", None, (4,), 32, 32, None),
        ("feed_forward", 0, (4,), 32, 64, "silu"),
        ("feed_forward", 1, (4,), 32, 64, None),
        ("feed_forward", None, (4,), 64, 32, None),
    ]
    assert net.branches == 8


def test_mixture_of_experts():
    net = jinit.trace(zoo.mixture, jnp.ones((2, 5)))
    assert facts(net, "stack", "fan_in", "fan_out", "activation", "closes_residual")[2:4] == [
        ((8,), 64, 32, "relu", False),
        ((8,), 32, 64, None, True),
    ]
    assert net.layers[1].role == "router"


@pytest.mark.parametrize(
    ("cell", "gates"),
    [
        (nn.LSTMCell, ["sigmoid"] * 3 + ["tanh"]),
        (nn.OptimizedLSTMCell, ["sigmoid"] * 3 + ["tanh"]),
        (nn.GRUCell, ["sigmoid"] * 2 + ["tanh"]),
        (nn.SimpleCell, ["tanh"]),
    ],
)
def test_recurrent_cells(cell, gates):
    net = jinit.trace(zoo.recurrent(cell), jnp.ones(zoo.SEQUENCES))
    found = facts(net, "role", "fan_in", "fan_out", "activation")[:-1]
    expected = [(role, fan, 16, f) for f in gates for role, fan in ((None, 12), ("recurrent", 16))]
    assert sorted(found, key=str) == sorted(expected, key=str)
    assert not where(net, "closes_residual")


def test_a_recurrent_program_does_not_grow_with_the_sequence():
    model = zoo.recurrent(nn.GRUCell)
    short, long = (jinit.trace(model, jnp.ones((1, n, 4))).program.ops for n in (3, 3000))
    assert len(short) == len(long)
