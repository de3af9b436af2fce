"""MNIST, Fashion-MNIST, CIFAR-10 and the bundled digits. Every file is checked against its hash."""

import hashlib
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pooch

from benchmarks.layouts import READING_ERRORS, candidates
from benchmarks.sources import SOURCES, Pair, Source

Name: TypeAlias = Literal["digits", "mnist", "fashion-mnist", "cifar10"]


class DataError(Exception):
    """The data cannot be had. The message says what to do."""


class Dataset(NamedTuple):
    """Standardized images, as `[example, height, width, channel]`, and their labels."""

    train: Pair
    test: Pair


def load(name: Name, data_dir: Path | None = None) -> Dataset:
    """Read a data set from `data_dir`, or else download it to the user's cache."""
    if name == "digits":
        if data_dir is not None:
            raise DataError("The digits are bundled. With --data-dir, also give --dataset.")
        train, test = _digits()
    else:
        source = SOURCES[name]
        folder = data_dir.expanduser() if data_dir else _download(name, source)
        train, test = source.decode([_read(name, folder, file) for file in source.contents])
    sample = train[0][:: -(-len(train[0]) // 10_000)]
    mean, std = np.float32(sample.mean((0, 1, 2))), np.float32(sample.std((0, 1, 2)))
    return Dataset(*(((x.astype("f") - mean) / std, y.astype(np.int32)) for x, y in (train, test)))


def as_tokens(images: Dataset, length: int = 32, levels: int = 17) -> Dataset:
    """Evenly spaced pixels as tokens, each of which is labelled with the next."""
    low, high = images.train[0].min(), images.train[0].max()

    def convert(x: np.ndarray) -> Pair:
        pixels = x.reshape(len(x), -1)[:, :: x[0].size // length][:, :length]
        tokens = np.rint((pixels - low) / (high - low) * (levels - 1)).astype(np.int32)
        return tokens[:, :-1], tokens[:, 1:]

    return Dataset(*(convert(x) for x, _ in images))


def _digits() -> tuple[Pair, Pair]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    x, y, held_out = digits.images[..., None], digits.target, np.arange(len(digits.target)) % 5 == 0
    return (x[~held_out], y[~held_out]), (x[held_out], y[held_out])


def _download(name: str, source: Source) -> Path:
    folder = Path(pooch.os_cache("jinit")) / name
    for file, checksum in source.downloads.items():
        try:
            pooch.retrieve(source.url + file, checksum, file, folder)
        except (OSError, ValueError) as error:
            wrong = isinstance(error, ValueError)
            cause = "What arrived has the wrong checksum" if wrong else f"{type(error).__name__}"
            raise DataError(
                f"Could not download {source.url}{file}. {cause}. Check the network and try again, "
                f"or put {', '.join(source.downloads)} in a folder and pass it as --data-dir."
            ) from error
    return folder


def _read(name: str, folder: Path, file: str) -> bytes:
    """One of the official files, from the first place that has its exact content."""
    source = SOURCES[name]
    problems = []
    for path, read in candidates(source, folder, file):
        try:
            content = read(path)
        except READING_ERRORS as error:
            problems.append(f"{path} is cut off or damaged ({error}).")
            continue
        if hashlib.sha256(content).hexdigest() == source.contents[file]:
            return content
        problems.append(f"{path} is not {name}'s {file}: it is cut off, or from another data set.")
    problem = problems[0] if problems else f"{folder} has no {file}, packed or unpacked."
    raise DataError(f"{problem} Get it from {source.url}, or leave out --data-dir to download it.")
