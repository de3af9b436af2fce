"""The numbers do not depend on how or where the runs are placed."""

import socket
import subprocess
import sys
from types import SimpleNamespace

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import jinit
from jinit.graph.flattening import flatten
from jinit.sweeps import runner
from jinit.sweeps.checkpoints import Checkpoints
from jinit.sweeps.data import as_split
from jinit.sweeps.models import FlatModel
from jinit.sweeps.objectives import cross_entropy
from jinit.sweeps.placement import choose_placement
from jinit.sweeps.training import Trainer
from tests import zoo
from tests.sweeps import job


@pytest.fixture(scope="module")
def reference(run):
    return run(seeds=11)


@pytest.mark.parametrize(
    "options",
    [
        {"devices": None},
        {"strategy": "loop"},
        {"strategy": "vmap", "runs_at_once": 4},
        {"strategy": "vmap", "devices": jax.devices()[:3]},
    ],
)
def test_any_placement_of_an_uneven_grid(options, run, reference, assert_same):
    assert_same(run(seeds=11, **options), reference)


@pytest.mark.parametrize(("groups", "compiled_loop"), [(1, True), (2, False)])
def test_no_slow_convolution_runs_in_a_loop_or_under_vmap(groups, compiled_loop, run, monkeypatch):
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Conv(4, (3,), feature_group_count=groups)(x), None

    def model(_, x):
        return nn.Dense(10)(zoo.scanned(Step, 2)(x.reshape(-1, 16, 4), None)[0].mean(1))

    runners, compile = [], runner.Runner._compile
    monkeypatch.setattr(
        runner.Runner, "_compile", lambda self: runners.append(self) or compile(self)
    )
    run(zoo.module(model))
    placement, text = runners[0].placement, runners[0]._advance.as_text()
    assert (placement.compiled_loop, placement.width) == (compiled_loop, 1)
    layouts = {word for word in text.split() if word.startswith("dim_labels=")}
    assert layouts
    assert all(word.startswith("dim_labels=b0f_0io->b0f") for word in layouts) or not compiled_loop
    assert compiled_loop or " while(" not in text


def test_two_processes_over_loopback(tmp_path, assert_same, monkeypatch):
    save = Checkpoints.save
    with monkeypatch.context() as patch:  # One process leaves the sweep half done.
        patch.setattr(Checkpoints, "save", lambda *a: save(*a) if a[2] == 20 else None)
        job.sweep(tmp_path / "checkpoints", 40, devices=jax.devices("cpu"))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, job.__file__, tmp_path, address]
    processes = [
        subprocess.Popen([*command, str(number)], env=job.ENVIRONMENT) for number in range(2)
    ]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    alone = job.sweep(None, 40)
    for name in ("0.json", "1.json", "checkpoints"):
        assert_same(jinit.SweepResult.load(tmp_path / name), alone)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_every_kind_of_key_gives_one_seed_the_same_dropout(impl, run, assert_same):
    model = zoo.module(lambda _, x, train: nn.Dense(10)(nn.Dropout(0.5)(x, not train)))
    inits = {"a": jinit.he_normal(), "b": jinit.he_normal()}
    with jax.default_prng_impl(impl):
        batched, looped = (run(model, inits, strategy=x) for x in ("vmap", "scan"))
    assert_same(batched, looped)
    np.testing.assert_array_equal(*batched.metrics["train_loss"])


@pytest.mark.parametrize(("statistics", "width"), [(None, 4), ({}, 4), ({"bytes_limit": 1100}, 2)])
def test_an_accelerator_need_not_know_its_memory(statistics, width, monkeypatch):
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: statistics)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    step = flatten(jax.make_jaxpr(jax.numpy.sin)(np.ones(100, "f")), leaves=0)
    assert choose_placement("auto", step, 4, [device], None).width == width


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_everything_lowers_for_accelerators(platform, key):
    x, y = zoo.ALL["resnet"][1][0], np.arange(16) % 10
    net = jinit.trace(zoo.resnet, x)
    model = FlatModel(zoo.resnet, {"": jinit.he_normal()}, [x], None, {True: {}, False: {}})
    trainer = Trainer(model, optax.adam, [0.1], {"loss": cross_entropy}, compute_dtype="bfloat16")

    def everything(key, data):
        state = trainer.start(model.start("", key), np.int32(0), np.int32(0))
        others = (
            jinit.orthogonal(),
            jinit.mirrored(),
            jinit.sparse(2),
            jinit.normal(),
            jinit.uniform(),
        )
        drawn = [initializer(key, (8, 8)) for initializer in others]
        return trainer.step(state, np.arange(8), data).leaves, jinit.init(key, net), drawn

    exported = jax.export.export(jax.jit(everything), platforms=[platform])(
        key, as_split("", (x, y))
    )
    assert exported.platforms == (platform,)
    assert "stablehlo.convolution" in exported.mlir_module()
