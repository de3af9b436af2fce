"""Reports as JSON, pictures and logs, each read back."""

import io
import json
import sys

import jax
import numpy as np
import pytest

import jinit

NAME = "_$\\bad{$ <b>[red]"


def diagnose(weight):
    params, x = {NAME: weight}, np.eye(4, dtype="f")
    net = jinit.trace(lambda p, x: jax.nn.relu(x @ p[NAME]), x, params=params)
    return jinit.diagnose(net, params, x, loss=lambda y: y)


@pytest.fixture(scope="module")
def report():
    return diagnose(np.random.default_rng(0).standard_normal((4, 8), "f"))


def test_json_is_strict_and_never_overwrites(report, tmp_path):
    report.save(path := tmp_path / "report.json")
    (layer,) = json.loads(path.read_text())["layers"]
    assert (layer["name"], layer["weights"]["std"]) == (NAME, report.layers[0].weights.std)
    broken = diagnose(np.full((4, 8), np.nan, "f"))
    assert json.loads(broken.to_json(), parse_constant=pytest.fail)["ok"] is False
    with pytest.raises(FileExistsError):
        broken.save(path)


@pytest.mark.parametrize("factor", [1, 0, np.nan])
def test_plots_draw_whatever_the_names_and_values(factor):
    report = diagnose(factor * np.eye(4, dtype="f"))
    heat = jinit.plot_gradients([report, report])
    for figure in (report.plot(), report.plot_histograms(), heat):
        figure.savefig(io.BytesIO())
    # The loss is the mean of 16 relus, of which 4 are active: each has a gradient of 1/16.
    std = np.std(np.eye(4) / 16) if factor == 1 else np.nan
    np.testing.assert_allclose(
        heat.axes[0].images[0].get_array().filled(np.nan), [[std, std]], 1e-5
    )
    assert heat.axes[0].get_yticklabels()[0].get_text() == NAME


def test_tensorboard(report, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for step in (0, 5):
        report.log_tensorboard(tmp_path, step)
    events = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    (tag,) = (tag for tag in events.Tags()["scalars"] if tag.startswith("weights_std/"))
    std = pytest.approx(report.layers[0].weights.std)
    assert [(x.step, x.value) for x in events.Scalars(tag)] == [(0, std), (5, std)]
    histogram = events.Histograms(f"weights/{NAME}")[0].histogram_value
    assert histogram.bucket == report.layers[0].weights.histogram.counts.tolist()


def test_wandb_offline(report, tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    with wandb.init(mode="offline") as run:
        report.log_wandb(run, step=3)
        run.log({}, step=4, commit=True)
        assert run.summary[f"weights_std/{NAME}"] == report.layers[0].weights.std
    wandb.teardown()
    assert b"histogram" in next(tmp_path.rglob("*.wandb")).read_bytes()


def test_a_missing_extra_is_named(report, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ModuleNotFoundError, match="'tensorboard' extra"):
        report.log_tensorboard(tmp_path)
