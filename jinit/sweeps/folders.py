"""A checkpoint folder on a disk or in a bucket. No name is ever read as a pattern."""

import contextlib
import os
import posixpath
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TypeAlias

from jinit.common.files import write_new


class DiskFolder:
    def __init__(self, path: str) -> None:
        self._root = Path(path).expanduser().absolute()

    def __str__(self) -> str:
        return str(self._root)

    def names(self, below: str = "") -> list[str]:
        """What a subfolder holds. One that does not exist holds nothing."""
        try:
            return sorted(os.listdir(self._root / below))
        except FileNotFoundError:
            return []

    def read(self, name: str) -> bytes:
        return (self._root / name).read_bytes()

    def write(self, name: str, text: str) -> None:
        write_new(self._root / name, text, overwrite=True)

    def download(self, name: str, target: Path) -> None:
        shutil.copytree(self._root / name, target)

    def upload(self, source: Path, name: str) -> None:
        """Copy a folder in. It appears whole, or not at all."""
        draft = f"{name}.draft"
        self.remove(draft)
        shutil.copytree(source, self._root / draft)
        self.remove(name)
        (self._root / draft).rename(self._root / name)

    def remove(self, name: str) -> None:
        shutil.rmtree(self._root / name, ignore_errors=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other sweeps out. The system frees the lock if this process is killed."""
        import filelock

        self._root.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self._root / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(
                f"The folder is in use by another sweep: {self}. Wait for it to end, or use a new "
                "folder. SweepResult.load reads its results so far."
            ) from None
        with lock:
            yield


class BucketFolder:
    def __init__(self, url: str) -> None:
        import fsspec

        self._url = url
        self._files, self._root = fsspec.url_to_fs(url)

    def __str__(self) -> str:
        return self._url

    def names(self, below: str = "") -> list[str]:
        """What a prefix holds. A bucket has no empty folders, so it may not exist."""
        self._files.invalidate_cache()
        try:
            paths = self._files.ls(self._path(below), detail=False)
        except FileNotFoundError:
            return []
        inside = [path.rstrip("/") for path in paths if path.rstrip("/") != self._path(below)]
        return sorted(posixpath.basename(path) for path in inside)

    def read(self, name: str) -> bytes:
        return self._files.cat_file(self._path(name))

    def write(self, name: str, text: str) -> None:
        self._files.pipe_file(self._path(name), text.encode())

    def download(self, name: str, target: Path) -> None:
        for path in self._files.find(self._path(name)):
            if not path.endswith("/"):  # Some tools store an object for each folder.
                copy = target / posixpath.relpath(path, self._path(name))
                copy.parent.mkdir(parents=True, exist_ok=True)
                self._files.get_file(path, str(copy))

    def upload(self, source: Path, name: str) -> None:
        """Copy a folder in, file by file. A copy that is cut short reads as damaged."""
        self.remove(name)
        for file in sorted(source.rglob("*")):
            if file.is_file():
                relative = file.relative_to(source).as_posix()
                self._files.put_file(str(file), self._path(f"{name}/{relative}"))

    def remove(self, name: str) -> None:
        for path in self._files.find(self._path(name)):
            self._files.rm_file(path)

    def locked(self) -> contextlib.AbstractContextManager[None]:
        """A bucket has no lock that ends with its process."""
        return contextlib.nullcontext()

    def _path(self, name: str) -> str:
        return posixpath.join(self._root, name).rstrip("/")


Folder: TypeAlias = DiskFolder | BucketFolder


def is_url(path: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(path)


def open_folder(path: str | os.PathLike[str]) -> Folder:
    name = os.fspath(path)
    if re.match(r"(gs|gcs|s3|az):/[^/]", name):
        raise ValueError(f"{name} lost a slash, as URLs do in pathlib. Pass the URL as a string.")
    return BucketFolder(name) if is_url(name) else DiskFolder(name)
