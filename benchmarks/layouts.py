"""The forms in which other tools keep a data set, each turned back into the official file."""

import gzip
import hashlib
import itertools
import pickle
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.sources import Source

READING_ERRORS = (
    OSError,
    EOFError,
    KeyError,
    ValueError,
    zlib.error,
    tarfile.TarError,
    zipfile.BadZipFile,
)

_KERAS_ARRAYS = {
    "train-images-idx3-ubyte": "x_train",
    "train-labels-idx1-ubyte": "y_train",
    "t10k-images-idx3-ubyte": "x_test",
    "t10k-labels-idx1-ubyte": "y_test",
}


def candidates(
    source: Source, folder: Path, file: str
) -> Iterator[tuple[Path, Callable[[Path], bytes]]]:
    """Each file below `folder` that may hold this official one, and how to get it from there."""
    readers: dict[str, Callable[[Path], bytes]] = {}
    # Some unpackers turn "images-idx3" into "images.idx3", or put each file in a folder of its own.
    names = file, f"{file}.gz", file.replace("-idx", ".idx")
    for parent, name in itertools.product(("", *names), names):
        readers[str(Path(parent, name))] = partial(_unpack, file=file)
    for archive in source.downloads:
        if archive.endswith(".tar.gz"):
            readers[archive] = partial(_unpack, file=file)
    if file in _KERAS_ARRAYS:
        readers["mnist.npz"] = partial(_from_keras, array=_KERAS_ARRAYS[file])
    batch = file.removesuffix(".bin")
    if batch in source.pickles:
        for name in (batch, "cifar-10-python.tar.gz"):
            readers[name] = partial(_from_pickle, file=batch, md5=source.pickles[batch])

    for below, (name, read) in itertools.product(source.folders, readers.items()):
        if (folder / below / name).is_file():
            yield folder / below / name, read


def _unpack(path: Path, file: str) -> bytes:
    if path.name.endswith(".tar.gz"):
        with tarfile.open(path) as archive:
            members = (archive.extractfile(x) for x in archive if x.name.endswith(f"/{file}"))
            return next((member.read() for member in members if member), b"")
    content = path.read_bytes()  # Browsers sometimes unpack a file and keep its name.
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def _from_keras(path: Path, array: str) -> bytes:
    with path.open("rb") as file:
        values = np.load(file, allow_pickle=False)[array]
    unsigned_bytes = 0x08
    header = struct.pack(f">HBB{values.ndim}I", 0, unsigned_bytes, values.ndim, *values.shape)
    return header + values.astype(np.uint8).tobytes()


def _from_pickle(path: Path, file: str, md5: str) -> bytes:
    content = _unpack(path, file)
    if hashlib.md5(content).hexdigest() != md5:  # Opening a pickle can run any code.
        raise ValueError("its checksum is not the official pickle's, so it was not opened")
    batch = pickle.loads(content, encoding="bytes")
    return np.column_stack([np.array(batch[b"labels"], np.uint8), batch[b"data"]]).tobytes()
