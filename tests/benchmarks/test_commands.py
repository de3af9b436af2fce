"""Each command's quick form."""

import pytest

from benchmarks.__main__ import COMMANDS, main


@pytest.mark.parametrize("command", COMMANDS)
def test_it_leaves_a_table(command, tmp_path):
    main([command, "--quick", "--out", str(tmp_path)])
    (table,) = tmp_path.glob("*/tables.txt")
    assert len(table.read_text("utf-8").splitlines()) > 4


def test_missing_data_ends_in_a_message(tmp_path):
    with pytest.raises(SystemExit, match="has no train-images"):
        main(["mlp", "--dataset", "mnist", "--data-dir", str(tmp_path)])
