"""`python -m benchmarks`. With no command, it compares starts for an MLP on bundled data."""

import sys
from collections.abc import Callable
from typing import Any

import tyro

from benchmarks.datasets import DataError
from benchmarks.experiments.auto import auto
from benchmarks.experiments.depth import depth
from benchmarks.experiments.diagnosis import diagnosis
from benchmarks.experiments.mlp import mlp
from benchmarks.experiments.optimizers import optimizers
from benchmarks.experiments.rescue import rescue
from benchmarks.experiments.resnet import resnet
from benchmarks.experiments.search import search
from benchmarks.experiments.transformer import transformer
from benchmarks.speed.report import speed
from benchmarks.survey.report import survey

_EXPERIMENTS = (mlp, resnet, depth, optimizers, transformer, search, auto, diagnosis, rescue)
COMMANDS: dict[str, Callable[..., Any]] = {
    command.__name__: command for command in (*_EXPERIMENTS, speed, survey)
}


def main(arguments: list[str]) -> None:
    try:
        tyro.extras.subcommand_cli_from_dict(
            COMMANDS, prog="python -m benchmarks", args=arguments or ["mlp"]
        )
    except (DataError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
