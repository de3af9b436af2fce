"""A folder gives back its own sweep's numbers, or none."""

import csv
import io
import json
import signal
import subprocess
import sys
import time
from functools import partial

import fsspec
import jax
import numpy as np
import optax
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from jax import numpy as jnp

import jinit
from jinit.sweeps.checkpoints import Checkpoints
from jinit.sweeps.folders import open_folder
from tests import zoo
from tests.sweeps import job
from tests.sweeps.stored import make


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, make.sweep(folder)


def test_a_killed_sweep_resumes_to_the_same_result(tmp_path, steps_trained):
    with subprocess.Popen([sys.executable, job.__file__, tmp_path], env=job.ENVIRONMENT) as process:
        while process.poll() is None and not list(tmp_path.glob("part-*/[4-9]0")):
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL

    one = {"devices": jax.devices("cpu")[:1]}
    saved = jinit.SweepResult.load(tmp_path).steps_done.sum()
    resumed = job.sweep(tmp_path, 200, **one)
    assert 40 <= saved == 3 * 200 - sum(steps_trained)
    np.testing.assert_equal(resumed.metrics, job.sweep(None, 200, **one).metrics)


def frozen(name):
    def optimizer(rate):
        freeze = optax.masked(optax.set_to_zero(), lambda tree: {k: k == name for k in tree})
        return optax.chain(optax.sgd(rate), freeze)

    return optimizer


def start_that_differs_for_seed_1(key):
    params = jinit.init(key, jinit.trace(make.Net(), make.X), jinit.he_normal())
    return jax.tree.map(lambda x: x + 0.01 * jax.random.key_data(key)[1], params)


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ({"learning_rates": [0.5]}, "learning_rates, optimizer"),
        ({"seeds": [0, 2]}, "seeds"),
        ({"inits": make.starts(bias=-0.5)}, "inits"),
        ({"inits": make.starts() | {"He": start_that_differs_for_seed_1}}, "inits"),
        ({"inits": dict(zip(["biased", "He"], make.starts().values(), strict=True))}, "inits"),
        ({"model": make.Net(dilation=3)}, "model"),
        ({"optimizer": partial(make.optimizer, momentum=0.8)}, "optimizer"),
        ({"optimizer": partial(make.optimizer, slows_at=1000)}, "optimizer"),
        ({"loss": lambda logits, y: logits**2}, "loss or metrics"),
        ({"metrics": {"size": lambda logits, y: logits**2}}, "loss or metrics"),
        ({"test": (make.X[128:], make.Y[128:][::-1])}, "data"),
    ],
)
def test_another_sweeps_folder_is_refused(change, difference, finished, steps_trained):
    with pytest.raises(ValueError, match=rf"differs in: {difference}\."):
        make.sweep(finished[0], **change)
    assert not steps_trained


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("augment", *(lambda _, x, axis=axis: jnp.flip(x, axis) for axis in (0, 1))),
        ("optimizer", frozen("Conv_0"), frozen("Dense_0")),
    ],
)
def test_a_change_of_one_parameter_or_of_wiring_is_refused(name, old, new, tmp_path):
    make.sweep(tmp_path, seeds=1, steps=1, **{name: old})
    with pytest.raises(ValueError, match=rf"differs in: {name}\."):
        make.sweep(tmp_path, seeds=1, steps=1, **{name: new})


def test_starts_in_another_order_keep_their_numbers(finished, steps_trained):
    folder, result = finished
    swapped = make.sweep(folder, inits=dict(reversed(make.starts().items())))
    assert (swapped.inits, steps_trained) == (("biased", "He"), [])
    np.testing.assert_array_equal(swapped.metrics["test_loss"], result.metrics["test_loss"][::-1])
    np.testing.assert_equal(vars(jinit.SweepResult.load(folder)), vars(result))


def test_other_libraries_are_confirmed_by_training(tmp_path, steps_trained):
    first = make.sweep(tmp_path, seeds=1)
    record = json.loads((tmp_path / "sweep.json").read_text())
    record["libraries"]["jax"], record["functions"] = "0.1", {}
    (tmp_path / "sweep.json").write_text(json.dumps(record))
    with pytest.raises(ValueError, match="how it trains"):
        make.sweep(tmp_path, seeds=1, model=make.Net(dilation=2))
    steps_trained.clear()
    np.testing.assert_equal(make.sweep(tmp_path, seeds=1).metrics, first.metrics)
    assert sum(steps_trained) == 10 + 30


def test_a_callback_is_confirmed_by_training(tmp_path):
    def through_python(factor):
        return {"augment": lambda _, x: jax.pure_callback(lambda x: factor * x, x, x)}

    first = make.sweep(tmp_path, seeds=1, **through_python(1))
    again = make.sweep(tmp_path, seeds=1, **through_python(1))
    np.testing.assert_equal(again.metrics, first.metrics)
    with pytest.raises(ValueError, match="how it trains"):
        make.sweep(tmp_path, seeds=1, **through_python(2))


def cut_off(part):
    for file in part.rglob("_METADATA"):
        file.write_bytes(file.read_bytes()[:100])


def overwritten(part):
    for file in part.rglob("d/*"):
        file.write_bytes(bytes(file.stat().st_size))


def silently_changed(part):
    import orbax.checkpoint as ocp

    (item,) = part.glob("*/default")
    tree = ocp.PyTreeCheckpointer().restore(item)
    ocp.PyTreeCheckpointer().save(item, tree | {"history": tree["history"] + 1}, force=True)


@pytest.mark.parametrize("damage", [cut_off, overwritten, silently_changed])
def test_only_a_damaged_part_is_trained_again(damage, tmp_path, steps_trained, caplog):
    first = make.sweep(tmp_path, seeds=1)
    part = next(tmp_path.glob("part-*"))
    damage(part)
    steps_trained.clear()
    np.testing.assert_equal(make.sweep(tmp_path, seeds=1).metrics, first.metrics)
    assert sum(steps_trained) == 30
    assert f"{part}/30 is damaged" in caplog.text
    assert jinit.SweepResult.load(tmp_path).steps_done is None


def test_a_folder_in_use_can_be_read_but_not_resumed(finished):
    folder, result = finished
    with open_folder(folder).locked():
        with pytest.raises(ValueError, match="folder is in use"):
            make.sweep(folder)
        np.testing.assert_equal(jinit.SweepResult.load(folder).metrics, result.metrics)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(ValueError, match="holds other files"):
        make.sweep(tmp_path)
    with pytest.raises(ValueError, match=r"has no sweep\.json"):
        jinit.SweepResult.load(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.tex"]


class MemoryBucket(MemoryFileSystem):
    protocol = "gs"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("gs://"))


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(MemoryBucket, "store", {})
    monkeypatch.setitem(sys.modules["fsspec.registry"]._registry, "gs", MemoryBucket)
    assert isinstance(fsspec.filesystem("gs"), MemoryBucket)
    return "gs://bucket"


@pytest.mark.parametrize("place", ["bucket", "tmp_path"])
def test_any_name_resumes_on_a_disk_and_in_a_bucket(place, request, finished, steps_trained):
    folder = f"{request.getfixturevalue(place)}/lrs=[0.01] *"
    make.killed(folder)
    assert jinit.SweepResult.load(folder).steps_done.tolist() == [[[30, 15]], [[5, 0]]]
    steps_trained.clear()
    np.testing.assert_equal(make.sweep(folder).metrics, finished[1].metrics)
    assert sum(steps_trained) == 15 + 25 + 30


def test_an_optimizer_with_a_key_resumes(run, tmp_path, monkeypatch, steps_trained):
    options = {"optimizer": partial(optax.noisy_sgd, key=7), "checkpoint_every": 3, "seeds": 1}
    save = Checkpoints.save
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", lambda *a: save(*a) if a[2] == 3 else None)
        whole = run(zoo.mlp(2), checkpoint_dir=tmp_path, **options)
    np.testing.assert_equal(run(checkpoint_dir=tmp_path, **options).metrics, whole.metrics)
    assert sum(steps_trained) == 6 + 3


def test_an_unfinished_result_shows_what_there_is(tmp_path):
    make.killed(tmp_path / "folder")
    result = jinit.SweepResult.load(tmp_path / "folder")
    he, biased = (line.split() for line in str(result).splitlines()[2:4])
    assert (he[:6], biased[2:]) == (["He", "0.05", "2", "of", "2", "10"], ["0", "of", "2"])
    assert [text.get_text() for text in result.plot().legends[0].get_texts()] == ["He"]

    result.save(tmp_path / "result.json")
    np.testing.assert_equal(vars(jinit.SweepResult.load(tmp_path / "result.json")), vars(result))
    result.save(tmp_path / "result.csv")
    rows = csv.DictReader(io.StringIO((tmp_path / "result.csv").read_text()))
    found = [f"{row['seed']} {row['step']} {row['diverged']}" for row in rows]
    assert found == ["0 10 False", "0 20 False", "0 30 False", "1 10 False"]
