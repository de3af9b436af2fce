"""MNIST, Fashion-MNIST, CIFAR-10 and the bundled digits. Every file is checked against its hash."""

import gzip
import hashlib
import tarfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import pooch

Name: TypeAlias = Literal["digits", "mnist", "fashion-mnist", "cifar10"]
Pair: TypeAlias = tuple[np.ndarray, np.ndarray]


class DataError(Exception):
    """The data cannot be had. The message says what to do."""


class Dataset(NamedTuple):
    """Standardized images, as `[example, height, width, channel]`, and their labels."""

    train: Pair
    test: Pair


class Source(NamedTuple):
    url: str
    downloads: Mapping[str, str]
    """The SHA-256 of each file to download."""
    contents: Mapping[str, str]
    """The SHA-256 of each file once it is unpacked."""
    folders: tuple[str, ...]
    """Where other tools keep the files, below the folder that a user names."""
    decode: Callable[[list[bytes]], tuple[Pair, Pair]]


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
    source = SOURCES[name]
    # Some unpackers turn "images-idx3" into "images.idx3", or put the file in a folder of its name.
    spellings = [file, f"{file}.gz", file.replace("-idx", ".idx"), f"{file}/{file}"]
    spellings += [archive for archive in source.downloads if archive.endswith(".tar.gz")]
    candidates = [folder / sub / spelling for sub in source.folders for spelling in spellings]
    problems = []
    for path in filter(Path.is_file, candidates):
        try:
            content = _unpack(path, file)
        except (OSError, EOFError, KeyError, zlib.error, tarfile.TarError) as error:
            problems.append(f"{path} is cut off or damaged ({error}).")
            continue
        if hashlib.sha256(content).hexdigest() == source.contents[file]:
            return content
        problems.append(f"{path} is not {name}'s {file}: it is cut off, or from another data set.")
    problem = problems[0] if problems else f"{folder} has no {file}, packed or unpacked."
    raise DataError(f"{problem} Get it from {source.url}, or leave out --data-dir to download it.")


def _unpack(path: Path, file: str) -> bytes:
    if path.name.endswith(".tar.gz"):
        with tarfile.open(path) as archive:
            members = (archive.extractfile(x) for x in archive if x.name.endswith(f"/{file}"))
            return next((member.read() for member in members if member), b"")
    content = path.read_bytes()  # Browsers sometimes unpack a file and keep its name.
    return gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content


def _decode_idx(files: list[bytes]) -> tuple[Pair, Pair]:
    x, x_test = (np.frombuffer(f, np.uint8, offset=16).reshape(-1, 28, 28, 1) for f in files[::2])
    y, y_test = (np.frombuffer(f, np.uint8, offset=8) for f in files[1::2])
    return (x, y), (x_test, y_test)


def _decode_cifar(files: list[bytes]) -> tuple[Pair, Pair]:
    def decode(content: bytes) -> Pair:
        records = np.frombuffer(content, np.uint8).reshape(-1, 1 + 3 * 32 * 32)
        images = records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        return np.ascontiguousarray(images), records[:, 0]

    return decode(b"".join(files[:-1])), decode(files[-1])


# fmt: off
SOURCES: dict[str, Source] = {
    "mnist": Source(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        {
            "train-images-idx3-ubyte.gz":
                "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
            "train-labels-idx1-ubyte.gz":
                "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
            "t10k-images-idx3-ubyte.gz":
                "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
            "t10k-labels-idx1-ubyte.gz":
                "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
        },
        {
            "train-images-idx3-ubyte":
                "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "train-labels-idx1-ubyte":
                "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "t10k-images-idx3-ubyte":
                "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "t10k-labels-idx1-ubyte":
                "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        },
        ("", "raw", "MNIST/raw", "mnist"),
        _decode_idx,
    ),
    "fashion-mnist": Source(
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets/",
        {
            "train-images-idx3-ubyte.gz":
                "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
            "train-labels-idx1-ubyte.gz":
                "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
            "t10k-images-idx3-ubyte.gz":
                "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
            "t10k-labels-idx1-ubyte.gz":
                "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        },
        {
            "train-images-idx3-ubyte":
                "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "train-labels-idx1-ubyte":
                "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "t10k-images-idx3-ubyte":
                "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "t10k-labels-idx1-ubyte":
                "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        },
        ("", "raw", "FashionMNIST/raw", "fashion-mnist"),
        _decode_idx,
    ),
    "cifar10": Source(
        "https://www.cs.toronto.edu/~kriz/",
        {
            "cifar-10-binary.tar.gz":
                "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        },
        {
            "data_batch_1.bin":
                "cee916563c9f80d84e3cc88e17fdc0941787f1244f00a67874d45b261883ada5",
            "data_batch_2.bin":
                "a591ca11fa1708a91ee40f54b3da4784ccd871ecf2137de63f51ada8b3fa57ed",
            "data_batch_3.bin":
                "bbe8596564c0f86427f876058170b84dac6670ddf06d79402899d93ceea26f67",
            "data_batch_4.bin":
                "014e562d6e23c72197cc727519169a60359f5eccd8945ad5a09d710285ff4e48",
            "data_batch_5.bin":
                "755304fc0b379caeae8c14f0dac912fbc7d6cd469eb67a1029a08a39453a9add",
            "test_batch.bin":
                "8e2eb146ae340b09e24670f29cabc6326dba54da8789dab6768acf480273f65b",
        },
        ("", "cifar-10-batches-bin"),
        _decode_cifar,
    ),
}
# fmt: on
