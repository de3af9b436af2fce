"""Saved results."""

import csv
import io

import numpy as np
import pytest

import jinit

NAME = '=$\\bad{$, "[red]" <b> é'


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


def test_a_tilde_is_the_home_folder(run, tmp_path, monkeypatch):
    home, elsewhere = tmp_path / "home", tmp_path / "elsewhere"
    elsewhere.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(elsewhere)
    result = run(checkpoint_dir="~/folder", seeds=1)
    result.save("~/result.json")
    assert sorted(path.name for path in home.iterdir()) == ["folder", "result.json"]
    assert not list(elsewhere.iterdir())
    for name in ("~/folder", "~/result.json"):
        np.testing.assert_equal(vars(jinit.SweepResult.load(name)), vars(result))
