"""What released versions stored still opens, with the same numbers."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import optax
import pytest

import jinit
from tests.sweeps.stored import make


@pytest.fixture
def stored(request, tmp_path):
    version = getattr(request, "param", 1)
    shutil.unpack_archive(Path(make.__file__).with_name(f"version_{version}.zip"), tmp_path)
    return tmp_path


def assert_matches(result, stored, index=...):
    """Against the numbers in the JSON itself, and not as jinit reads them."""
    expected = json.loads((stored / "result.json").read_text())["metrics"]
    for name, values in expected.items():
        np.testing.assert_allclose(result.metrics[name], np.array(values)[index], rtol=1e-4)


def contents(folder):
    return {x: x.read_bytes() for x in folder.rglob("*") if x.is_file() and x.name != ".lock"}


@pytest.mark.parametrize("name", ["result.json", "finished"])
def test_a_finished_sweep_loads(name, stored):
    result = jinit.SweepResult.load(stored / name)
    assert_matches(result, stored)
    assert (result.inits, result.optimizers, result.steps) == (("He", "biased"), None, (10, 20, 30))
    assert result.steps_per_epoch == {"result.json": 8, "finished": None}[name]
    assert ("epochs to 90%" in str(result)) == (name == "result.json")


def test_a_folder_whose_name_is_a_pattern_loads(stored):
    assert_matches(jinit.SweepResult.load(stored / "lrs=[0.01]"), stored, np.s_[:, :, :1])


@pytest.mark.parametrize("stored", [1, 2], indirect=True)
def test_a_killed_sweep_loads(stored):
    result, whole = (jinit.SweepResult.load(stored / name) for name in ("killed", "result.json"))
    assert result.steps_done.tolist() == [[[30, 15]], [[5, 0]]]
    assert result.reached.sum(-1).tolist() == [[[3, 1]], [[0, 0]]]
    assert not result.diverged.any()
    for name, values in result.metrics.items():
        np.testing.assert_array_equal(values, np.where(result.reached, whole.metrics[name], np.nan))


def test_a_killed_sweep_resumes_and_is_confirmed_only_once(stored, steps_trained):
    assert_matches(make.sweep(stored / "killed"), stored)
    to_confirm, to_finish = 30 + 5, 15 + 25 + 30
    assert sum(steps_trained) == to_confirm + to_finish
    assert_matches(make.sweep(stored / "killed"), stored)
    assert sum(steps_trained) == to_confirm + to_finish


@pytest.mark.parametrize("stored", [1, 2], indirect=True)
def test_a_killed_sweep_resumes_with_its_starts_in_another_order(stored):
    result = make.sweep(stored / "killed", inits=dict(reversed(make.starts().items())))
    assert result.inits == ("biased", "He")
    assert_matches(result, stored, np.s_[::-1])


def with_class_weights(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels) * (1 + labels)


@pytest.mark.parametrize(
    "change",
    [
        {"model": make.Net(dilation=3)},
        {"optimizer": partial(make.optimizer, momentum=0.8)},
        {"optimizer": partial(make.optimizer, slows_at=22)},
        {"inits": make.starts(bias=-0.5)},
        {"loss": with_class_weights},
    ],
    ids=["dilation", "inside cond", "late schedule", "sign", "loss"],
)
def test_what_version_1_could_not_tell_apart_is_refused(change, stored):
    before = contents(stored / "killed")
    with pytest.raises(ValueError, match="differs in: how it trains"):
        make.sweep(stored / "killed", **change)
    assert contents(stored / "killed") == before


def test_a_damaged_part_is_trained_again(stored, caplog):
    next((stored / "finished").glob("part-*/30/default/_METADATA")).write_text("{")
    assert_matches(make.sweep(stored / "finished"), stored)
    assert "is damaged" in caplog.text
