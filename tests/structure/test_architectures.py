"""What `trace` finds in today's architectures, against answers that were worked out on paper."""

from unittest import mock

import flax.linen as nn
import jax
import numpy as np
import pytest
from jax import lax, numpy as jnp

import jinit
from jinit import recipes
from tests import architectures as models, zoo


def traced(name):
    model, inputs = models.ALL[name]
    return jinit.trace(model, *inputs)


def facts(net, *names):
    kernels = [layer for layer in net.layers if layer.is_kernel]
    return [tuple(getattr(layer, name) for name in names) for layer in kernels]


def closers(net):
    return [layer.name.removeprefix("params/") for layer in net.layers if layer.closes_residual]


@pytest.mark.parametrize(
    ("name", "branches", "attentions"),
    [
        ("llama", 4, 2),
        ("gemma", 4, 2),
        ("t5", 5, 3),
        ("gathered experts", 1, 0),
        ("ragged experts", 1, 0),
        ("diffusion transformer", 4, 2),
        ("diffusion unet", 4, 1),
        ("state space", 1, 0),
        ("graph network", 2, 0),
        ("coupling flow", 0, 0),
        ("lora", 1, 1),
        ("merged lora", 1, 1),
    ],
)
def test_everything_is_placed_and_counted(name, branches, attentions):
    net = traced(name)
    assert (net.branches, net.attentions, net.unplaced, net.unexamined) == (
        branches,
        attentions,
        {},
        (),
    )


@pytest.mark.parametrize("name", ["gemma", "gathered experts", "state space", "merged lora"])
def test_every_tool_runs(name, key):
    net, inputs = traced(name), models.ALL[name][1]
    params = jinit.init(key, net)
    assert jinit.diagnose(net, params, *inputs).ok
    scaled, _ = jinit.lsuv(net, params, *inputs)
    _, again = jinit.lsuv(net, scaled, *inputs)
    np.testing.assert_allclose(np.hstack(list(again.factors.values())), 1, atol=1e-3)


LLAMA_BLOCK = [
    ("query", 32, 32, 8),
    ("key", 32, 16, 8),
    ("value", 32, 16, 8),
    ("attention_output", 32, 32, None),
    ("feed_forward", 32, 64, None),
    ("feed_forward", 32, 64, None),
    ("feed_forward", 64, 32, None),
]


@pytest.mark.parametrize("name", ["llama", "gemma"])
def test_language_models(name):
    found = facts(traced(name), "role", "fan_in", "fan_out", "head_size")
    assert found == [*LLAMA_BLOCK, *LLAMA_BLOCK, ("head", 32, 50, None)]


def test_gemmas_norms_and_factor(key):
    net = traced("gemma")
    assert closers(net) == [f"OffsetNorm_{number}/w" for number in (1, 2, 5, 6)]
    assert net.layers[0].output_factor == pytest.approx(32**0.5)
    params = jinit.init(key, net)["params"]
    # Four branches, each closed by a scale of 1 / √4.
    assert (params["OffsetNorm_0"]["w"][0], params["OffsetNorm_1"]["w"][0]) == (0, -0.5)


def test_t5s_relative_positions_start_small():
    net = traced("t5")
    (table,) = (layer for layer in net.layers if layer.role == "relative_position")
    assert table.path == "params/Embed_1/embedding"
    assert jinit.plan(net)[table.path][0].variance < 0.01


@pytest.mark.parametrize("name", ["gathered experts", "ragged experts"])
def test_sparse_experts(name):
    assert facts(traced(name), "role", "stack", "fan_in", "fan_out", "bias")[1:4] == [
        ("router", (), 32, 6, None),
        ("feed_forward", (6,), 32, 48, "params/c"),
        ("feed_forward", (6,), 48, 32, None),
    ]


def test_adaln_gates_are_the_closers(key):
    model, inputs = models.ALL["diffusion transformer"]
    net = jinit.trace(model, *inputs)
    assert closers(net) == [f"Dense_{n}/kernel[{block}]" for n in (3, 6) for block in (2, 5)]
    report = jinit.diagnose(net, jinit.init(key, net, recipes.zero_residual()), *inputs)
    assert "no-gradient" not in [finding.code for finding in report.findings]


def test_diffusion_unet():
    net = traced("diffusion unet")
    attention = "MultiHeadAttention_0/out/kernel"
    assert closers(net) == ["Conv_2/kernel", "Conv_5/kernel", attention, "Conv_9/kernel"]
    shortcuts = [layer.path for layer in net.layers if layer.role == "shortcut"]
    assert shortcuts == ["params/Conv_6/kernel", "params/Conv_10/kernel"]


def test_state_space(key):
    net = traced("state space")
    assert facts(net, "fan_in", "fan_out", "activation")[1:-1] == [
        *[(32, 64, None), (32, 64, "silu"), (4, 4, "silu")],
        *[(64, 2, None), (64, 4, None), (64, 4, None), (2, 64, "softplus"), (64, 32, None)],
    ]
    assert {"params/a", "params/d"} <= set(jinit.plan(net).kept)


def test_a_linear_recurrence_as_an_associative_scan():
    def combine(first, second):
        return first[0] * second[0], second[0] * first[1] + second[1]

    def model(self, x):
        normed = nn.LayerNorm()(x)
        decay = jnp.broadcast_to(nn.sigmoid(self.param("a", models.normal, (8,))), (16, 6, 8))
        _, states = lax.associative_scan(combine, (decay, nn.Dense(8)(normed)), axis=1)
        return x + nn.gelu(nn.Dense(12)(states) + normed * self.param("d", models.normal, (12,)))

    net = jinit.trace(zoo.module(model), models.SEQUENCES)
    assert (net.branches, net.unexamined) == (1, ())


def test_graph_network():
    assert facts(traced("graph network"), "fan_in", "activation", "closes_residual")[1:3] == [
        (64, "relu", False),
        (24, None, True),
    ]


def test_coupling_flow():
    assert facts(traced("coupling flow"), "block", "fan_in", "fan_out", "role")[3:] == [
        (None, 6, 32, None),
        (0, 32, 6, "head"),
        (1, 32, 6, "head"),
    ]


@pytest.mark.parametrize("name", ["lora", "merged lora"])
def test_lora_leaves_its_base_alone(name, key):
    net = traced(name)
    found = {each.path[-2:]: (each.role, each.adapter, each.shape) for each in net.layers}
    assert (found["a0"][0], found["b0"][0], found["c0"][0]) == ("query", "value", "head")
    assert (found["c1"], found["c2"]) == (("adapter", "down", (32, 2)), ("adapter", "up", (2, 10)))
    params = jinit.init(key, net)["params"]
    assert params["c1"].all()
    assert not params["c2"].any()


def test_nnx_lora(nnx):
    model = nnx.LoRALinear(8, 4, lora_rank=2, rngs=nnx.Rngs(0))
    net = jinit.trace(model, jnp.ones((2, 8)))
    assert facts(net, "role", "adapter") == [("head", None), ("adapter", "down"), ("adapter", "up")]


@pytest.mark.parametrize(
    "rotate", [models.rotate_pairs, models.rotate_complex, models.rotate_part, zoo.rotate]
)
def test_rotary_embeddings_leave_one_query_and_one_key(rotate):
    model = zoo.module(lambda _, x: models.self_attention(x, rotate))
    assert facts(jinit.trace(model, models.SEQUENCES), "role", "fan_out") == [
        ("query", 32),
        ("key", 16),
        ("value", 16),
        ("attention_output", 32),
    ]


@pytest.mark.parametrize("add", [lambda x, a, b: x + a + b, lambda x, a, b: x + (a + b)])
def test_attention_and_an_mlp_in_parallel(add):
    def model(_, x):
        for _ in range(3):
            normed = nn.LayerNorm()(x)
            x = add(x, models.self_attention(normed), models.gated_mlp(normed))
        return x

    net = jinit.trace(zoo.module(model), jnp.ones((2, 6, 32)))
    assert (net.branches, len(closers(net))) == (6, 6)


@pytest.mark.parametrize("shape", [(2, 1, 1, 6), (2, 4, 6, 6)])
def test_a_mask_that_is_an_input_is_no_skip(shape):
    def model(_, x, mask):
        for _ in range(3):
            x += models.self_attention(x, adjust=lambda scores: scores + (1 - mask) * -1e9)
        return x

    assert jinit.trace(zoo.module(model), jnp.ones((2, 6, 32)), jnp.ones(shape)).branches == 3


def test_cudnn_attention():
    def model(_, x):
        parts = (models.split_heads(nn.Dense(64, dtype=x.dtype)(x)) for _ in range(3))
        mixed = jax.nn.dot_product_attention(*parts, implementation="cudnn")
        return x + nn.Dense(64)(mixed.reshape(x.shape))

    checks = "jax._src.cudnn.fused_attention_stablehlo"
    with (
        mock.patch(f"{checks}.check_cudnn_version", return_value=92000),
        mock.patch(f"{checks}.check_is_flash_attention"),
    ):
        net = jinit.trace(zoo.module(model), jnp.ones((2, 8, 64), jnp.bfloat16))
    assert facts(net, "role", "head_size") == [
        *[("query", 16), ("key", 16), ("value", 16), ("attention_output", None)]
    ]


def test_pooling_with_one_learned_query():
    def model(self, x):
        query = jnp.tile(self.param("a", models.normal, (1, 1, 12)), (len(x), 1, 1))
        return nn.MultiHeadAttention(2)(query, x)

    roles = [layer.role for layer in jinit.trace(zoo.module(model), models.SEQUENCES).layers]
    assert roles == ["token", "query", "key", "value", "attention_output"]


def test_learned_queries_and_tables():
    def model(self, x):
        latents = jnp.broadcast_to(self.param("a", models.normal, (3, 12)), (len(x), 3, 12))
        bias = self.param("b", models.normal, (2, 3, 6))
        query = models.split_heads(nn.Dense(8)(nn.LayerNorm()(latents)), 2)
        key, value = (models.split_heads(nn.Dense(8)(x), 2) for _ in range(2))
        return models.attend(query, key, value, lambda scores: scores + bias)

    net = jinit.trace(zoo.module(model), models.SEQUENCES)
    assert [(layer.kind, layer.role) for layer in net.layers] == [
        *[("table", "token"), ("norm", None), ("dense", "query"), ("dense", "key")],
        *[("dense", "value"), ("table", "relative_position")],
    ]


@pytest.mark.parametrize(
    "copy",
    [
        lax.optimization_barrier,
        lambda x: lax.optimization_barrier((jnp.ones(3), x))[1],
        jax.device_put,
        lambda x: lax.reduce_precision(x, 8, 7),
    ],
)
def test_copies_change_nothing(copy):
    def model(_, x, copy):
        x = copy(nn.Dense(8)(x))
        return nn.Dense(2)(copy(x) + copy(nn.Dense(8)(copy(nn.relu(copy(nn.Dense(8)(x)))))))

    nets = [jinit.trace(zoo.module(model), models.ROWS, copy=each) for each in (copy, lambda x: x)]
    assert str(nets[0]) == str(nets[1])


def test_batch_norm_across_a_named_axis(key):
    model = zoo.module(lambda _, x: nn.BatchNorm(False, axis_name="batch")(nn.Dense(8)(x)))
    net = jinit.trace(model, models.ROWS)
    assert [(layer.kind, layer.norm) for layer in net.layers] == [
        ("dense", "batch"),
        ("norm", "batch"),
    ]
    report = jinit.diagnose(net, jinit.init(key, net), models.ROWS)
    assert report.layers[1].activations.std == pytest.approx(1, abs=1e-3)
