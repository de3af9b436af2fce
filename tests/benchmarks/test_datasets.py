"""Loading and downloading, with small stand-ins for the real files on a loopback server."""

import functools
import gzip
import hashlib
import http.server
import io
import pickle
import struct
import tarfile
import threading
from pathlib import Path

import numpy as np
import pytest

from benchmarks import datasets

PIXELS = np.random.default_rng(0).integers(0, 256, (3, 3072), np.uint8)
LABELS = np.uint8([7, 0, 9])


def digest(files):
    return {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}


def stand_in(name):
    """The unpacked files, and the ones to download."""
    names = datasets.SOURCES[name].contents
    if name != "cifar10":
        images = struct.pack(">4I", 2051, 3, 28, 28) + PIXELS[:, :784].tobytes()
        labels = struct.pack(">2I", 2049, 3) + LABELS.tobytes()
        contents = {file: images if "images" in file else labels for file in names}
        return contents, {f"{file}.gz": gzip.compress(x) for file, x in contents.items()}
    contents = dict.fromkeys(names, np.column_stack([LABELS, PIXELS]).tobytes())
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for file, content in contents.items():
            (member := tarfile.TarInfo(f"cifar-10-batches-bin/{file}")).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return contents, {"cifar-10-binary.tar.gz": packed.getvalue()}


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


@pytest.fixture(params=["mnist", "cifar10"])
def served(request, tmp_path, monkeypatch):
    contents, downloads = stand_in(name := request.param)
    write(tmp_path / "site", downloads)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        source = datasets.SOURCES[name]._replace(
            url=url, downloads=digest(downloads), contents=digest(contents)
        )
        monkeypatch.setitem(datasets.SOURCES, name, source)
        monkeypatch.setattr(datasets.pooch, "os_cache", lambda _: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield name, contents, downloads, server
        server.shutdown()


def test_a_download_and_every_layout_give_the_same_images(served, tmp_path):
    name, contents, downloads, _ = served
    x, y = datasets.load(name).test
    green = PIXELS[:, 1024:2048] if name == "cifar10" else PIXELS[:, :784]
    assert np.corrcoef(x[..., x.shape[-1] // 2].ravel(), green.ravel())[0, 1] == pytest.approx(1)
    assert y.tolist() == LABELS.tolist()
    below = "MNIST/raw" if name == "mnist" else "cifar-10-batches-bin"
    for folder, inner, files in (("a", "", contents), ("b", "", downloads), ("c", below, contents)):
        write(tmp_path / folder / inner, files)
        np.testing.assert_array_equal(datasets.load(name, tmp_path / folder).test[0], x)


@pytest.mark.parametrize("packed", [False, True])
def test_missing_and_cut_off_files(packed, served, tmp_path):
    name, *files, _ = served
    with pytest.raises(datasets.DataError, match=r"has no .* Get it from"):
        datasets.load(name, tmp_path)
    write(tmp_path, {file: x[: len(x) // 2] for file, x in files[packed].items()})
    with pytest.raises(datasets.DataError, match="cut off"):
        datasets.load(name, tmp_path)


def test_a_wrong_download_and_no_network(served, tmp_path):
    name, _, downloads, server = served
    write(tmp_path / "site", dict.fromkeys(downloads, b"<html>Please log in</html>"))
    with pytest.raises(datasets.DataError, match="wrong checksum"):
        datasets.load(name)
    server.shutdown()
    server.server_close()
    with pytest.raises(datasets.DataError, match=r"Check the network.*--data-dir"):
        datasets.load(name)


def as_keras_saves_it(folder):
    images = PIXELS[:, :784].reshape(3, 28, 28)
    np.savez(folder / "mnist.npz", x_train=images, y_train=LABELS, x_test=images, y_test=LABELS)


def in_a_folder_for_each_file(folder):
    for file, content in stand_in("mnist")[0].items():
        write(folder / file, {file.replace("-idx", ".idx"): content})


@pytest.mark.parametrize("served", ["mnist"], indirect=True)
@pytest.mark.parametrize("save", [as_keras_saves_it, in_a_folder_for_each_file])
def test_mnist_as_other_tools_leave_it(save, served, tmp_path):
    save(tmp_path)
    np.testing.assert_equal(datasets.load("mnist", tmp_path), datasets.load("mnist"))


class TouchesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("served", ["cifar10"], indirect=True)
def test_cifar_pickles_are_opened_only_with_the_right_checksum(served, tmp_path, monkeypatch):
    source, folder = datasets.SOURCES["cifar10"], tmp_path / "cifar-10-batches-py"
    batch = pickle.dumps({b"data": PIXELS, b"labels": LABELS.tolist()})
    checksums = dict.fromkeys(source.pickles, hashlib.md5(batch).hexdigest())
    monkeypatch.setitem(datasets.SOURCES, "cifar10", source._replace(pickles=checksums))
    write(folder, dict.fromkeys(checksums, batch))
    np.testing.assert_equal(datasets.load("cifar10", tmp_path), datasets.load("cifar10"))

    write(folder, {"data_batch_2": pickle.dumps(TouchesAFile(tmp_path / "opened"))})
    with pytest.raises(datasets.DataError, match=r"data_batch_2.*not opened"):
        datasets.load("cifar10", tmp_path)
    assert not (tmp_path / "opened").exists()
