"""Each command's quick form, against what theory says of it and against the files that it saves."""

import csv
import math
import re
from collections import defaultdict

import numpy as np
import pytest

import jinit
from benchmarks.__main__ import COMMANDS, main
from benchmarks.speed.report import _compare
from benchmarks.speed.timing import Timing
from benchmarks.survey.haiku_models import nets
from benchmarks.survey.report import find_mistakes


class Output:
    def __init__(self, folder):
        self.folder = folder
        self.text = (folder / "tables.txt").read_text("utf-8")

    def table(self, number):
        """The rows of a Markdown table, as dicts."""
        lines = re.findall(r"(?m)(?:^ *\|.*\n)+", self.text)[number].splitlines()
        header, _, *rows = ([cell.strip() for cell in x.split("|")[1:-1]] for x in lines)
        return [dict(zip(header, row, strict=True)) for row in rows]

    def last(self, name, metric):
        """A saved sweep's last figure for each start, as `[..., seed]`."""
        result = jinit.SweepResult.load(self.folder / f"{name}.json")
        return dict(zip(result.inits, result.metrics[metric][..., -1], strict=True))


@pytest.fixture
def output(request, tmp_path):
    """Of the command that the test is named for."""
    main([request.node.name.removeprefix("test_"), "--quick", "--out", str(tmp_path)])
    (folder,) = tmp_path.iterdir()
    return Output(folder)


def mean(cell):
    return float(cell.split()[0])


def test_every_command_has_a_test():
    assert [name for name in COMMANDS if f"test_{name}" not in globals()] == []


def test_mlp(output):
    accuracy, loss = (output.last("mlp", metric) for metric in ("test_accuracy", "test_loss"))
    np.testing.assert_allclose(loss["zeros"], math.log(10), 0.01)  # Only the last bias can learn.
    assert accuracy["zeros"].max() < 0.2 < accuracy["Xavier uniform"].min()
    assert accuracy["Xavier uniform"].max() < accuracy["He normal"].min()
    assert f"{100 * accuracy['He normal'].mean():.2f} ±" in output.text


def test_resnet(output):
    starts = {"batch-norm": "He, zeroed closers", "no-norm": "Fixup"}
    for number, (name, start) in enumerate(starts.items()):
        saved = jinit.SweepResult.load(output.folder / f"{name}.json")
        shown = dict(row.values() for row in output.table(number))
        assert {"He", "auto", start} < shown.keys()
        changes = saved.metrics["train_loss_change"][:, 0, :, 0].mean(1)
        np.testing.assert_allclose([mean(shown[x]) for x in saved.inits], changes, 0.01)
    # Fixup's head is zero, and a few steps hardly move it.
    np.testing.assert_allclose(output.last("no-norm", "test_loss")["Fixup"], math.log(10), 0.02)


def test_depth(output):
    (accuracy,), (ratios,) = output.table(0), output.table(1)
    assert mean(accuracy["auto"]) > 2 * mean(accuracy["Xavier"])
    # Each of 8 relu layers halves the gradient's variance, unless He makes up for it.
    assert mean(ratios["LeCun (Flax)"]) == pytest.approx(8 * math.log10(0.5), abs=0.7)
    assert mean(ratios["He"]) == pytest.approx(0, abs=0.7)
    assert mean(ratios["auto"]) == pytest.approx(0, abs=0.05)  # It is an isometry.


def test_optimizers(output):
    rows = {row["optimizer"]: row for row in output.table(0)}
    for start, accuracy in output.last("optimizers", "test_accuracy").items():
        best = 100 * accuracy.mean(-1).max(-1)
        np.testing.assert_allclose([mean(row[start]) for row in rows.values()], best, atol=0.06)
    assert mean(rows["Adam"]["best less worst"]) < mean(rows["SGD"]["best less worst"])


def test_transformer(output):
    rows = {row["start"]: row for row in output.table(0)}
    even = np.log(np.arange(1, 32)).mean()  # Position i attends to i tokens.
    assert mean(rows["gpt2"]["attention entropy"]) == pytest.approx(even, abs=0.005)
    assert mean(rows["Flax's default"]["attention entropy"]) < even - 0.1
    assert mean(rows["auto"]["first loss"]) == pytest.approx(math.log(17), 0.05)
    for start, loss in output.last("transformer", "test_loss").items():
        assert loss.mean() < mean(rows[start]["first loss"])


def test_search(output):
    losses = defaultdict(list)
    with (output.folder / "validation.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            losses[row["init"]].append(float(row["test_loss"]))
    best = min(losses, key=lambda start: np.mean(losses[start]))
    assert f"The best of 2 settings on the validation split: {best}" in output.text
    assert jinit.SweepResult.load(output.folder / "test.json").seeds == (2, 3)


def test_auto(output):
    rows = {row["start"]: row for row in output.table(0)}
    assert mean(rows["auto"]["first loss"]) == pytest.approx(math.log(10), 0.1)
    assert mean(rows["He"]["first loss"]) > 1.2 * math.log(10)
    assert mean(rows["auto"]["final accuracy, %"]) > 20


def test_diagnosis(output):
    he, zeros = output.table(0)
    assert (he["ok"], zeros["ok"], zeros["findings"]) == ("True", "False", "no-gradient 3")
    assert mean(zeros["accuracy"]) < 0.2
    assert min(mean(he["accuracy"]), mean(zeros["after the fix"])) > 0.7
    assert "agrees with training in 2 of 2" in output.text


def test_rescue(output):
    losses = output.last("sgd-0.5", "test_loss")
    assert list(losses) == ["he_normal(gain=0.5)", "GradInit", "LSUV"]
    # Three halved layers give logits of an eighth, so the loss stays near that of equal logits.
    np.testing.assert_allclose(losses["he_normal(gain=0.5)"], math.log(10), 0.02)
    assert np.all(losses["GradInit"] < losses["he_normal(gain=0.5)"])


def test_speed(output):
    (initializer,), (trace,) = output.table(0), output.table(1)
    assert (initializer["case"], trace["case"]) == ("he_normal, 8 × 8", "trace, MLP 5 × 256")
    for row, peer in ((initializer, "JAX"), (trace, "eval_shape")):
        for column in ("first call, ms", "warm, ms"):
            assert re.match(rf"[\d.]+; {peer} [\d.]+×", row[column])


def test_a_ratio_is_the_peers_time_over_ours():
    ours, peers = Timing(first=0.5, warm=0.002), {"JAX": Timing(first=0.25, warm=0.006)}
    assert _compare(ours, peers, "first") == "500; JAX 0.5×"
    assert _compare(ours, peers, "warm") == "2; JAX 3×"


def test_missing_data_ends_in_a_message(tmp_path):
    with pytest.raises(SystemExit, match="has no train-images"):
        main(["mlp", "--dataset", "mnist", "--data-dir", str(tmp_path)])


def test_survey(tmp_path):
    main(["survey", "--sources", "haiku", "--out", str(tmp_path)])
    rows = {row["model"]: row for row in Output(tmp_path / "survey-1").table(0)}
    # Twenty convolutions, each with a norm's scale and bias, and the head with its bias.
    assert rows["ResNet18"]["used weights placed"] == "62 of 62"
    assert rows["ResNet18"]["branches"] == "8 of 8"


def test_the_survey_notices_a_misread_model():
    subject = nets()["MLP"]()
    net = subject.trace().override("linear_1", fan_in=3, closes_residual=True)
    assert len(list(find_mistakes(subject, net))) == 2
