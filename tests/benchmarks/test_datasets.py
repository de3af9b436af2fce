"""Loading and downloading, with small stand-ins for the real files on a loopback server."""

import functools
import gzip
import hashlib
import http.server
import io
import tarfile
import threading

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
        images, labels = bytes(16) + PIXELS[:, :784].tobytes(), bytes(8) + LABELS.tobytes()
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
