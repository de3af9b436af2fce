"""Checkpoints and saved results."""

import csv
import io
import signal
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import jinit
from jinit.sweeps.runner import Runner
from tests.sweeps import job

NAME = '=$\\bad{$, "[red]" <b> é'


def test_a_killed_sweep_resumes_to_the_same_result(tmp_path, monkeypatch):
    with subprocess.Popen([sys.executable, job.__file__, tmp_path], env=job.ENVIRONMENT) as process:
        while process.poll() is None and not list(tmp_path.glob("part-*/[4-9]0")):
            time.sleep(0.005)
        process.send_signal(signal.SIGKILL)
    assert process.returncode == -signal.SIGKILL

    one = {"devices": jax.devices()[:1]}
    whole, steps, stretch = job.sweep(None, 200, **one), [], Runner._stretch
    monkeypatch.setattr(Runner, "_stretch", lambda *a: steps.append(a[-1] - a[-2]) or stretch(*a))
    resumed = job.sweep(tmp_path, 200, **one)
    np.testing.assert_equal(resumed.metrics, whole.metrics)
    assert 0 < sum(steps) <= 3 * 200 - 40


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"learning_rates": [0.5]}, "learning_rates"),
        ({"inits": {"He": jinit.he_uniform()}}, "inits"),
        ({"loss": lambda logits, y: logits**2}, "loss"),
    ],
)
def test_another_sweeps_folder_is_refused(options, difference, run, tmp_path):
    run(checkpoint_dir=tmp_path, seeds=1)
    with pytest.raises(ValueError, match=f"differs in: {difference}"):
        run(checkpoint_dir=tmp_path, seeds=1, **options)


@pytest.fixture(scope="module")
def result(run):
    return run(inits={NAME: jinit.he_normal()}, learning_rates=[0.1, 1e30])


def test_json_loads_again_also_as_editors_save_it(result, tmp_path):
    result.save(path := tmp_path / "result.json")
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (copy := tmp_path / encoding).write_text(path.read_text() + "\r\n", encoding)
        np.testing.assert_equal(vars(jinit.SweepResult.load(copy)), vars(result))
    copy.write_text(path.read_text()[:-9])
    with pytest.raises(ValueError, match="not a whole JSON"):
        jinit.SweepResult.load(copy)
    copy.write_text(path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(ValueError, match="Upgrade"):
        jinit.SweepResult.load(copy)
    with pytest.raises(FileExistsError):
        result.save(copy)


def test_names_stay_text(result, tmp_path):
    result.save(path := tmp_path / "result.csv")
    rows = list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig"))))
    assert (len(rows), rows[0]["init"]) == (8, f"'{NAME}")
    assert float(rows[3]["test_loss"]) == result.metrics["test_loss"][0, 0, 1, 1]
    assert NAME in str(result)
    (figure := result.plot()).savefig(io.BytesIO())
    assert figure.legends[0].get_texts()[0].get_text() == NAME


def test_intervals_are_students():
    from scipy import stats

    values = np.array([0.3, 0.1, 0.9, 0.4])
    mean, half = jinit.interval(values)
    np.testing.assert_allclose(
        (mean - half, mean + half), stats.ttest_1samp(values, 0).confidence_interval()
    )
