"""Write results without losing earlier ones."""

import os
from pathlib import Path


def write_new(path: str | os.PathLike[str], text: str, overwrite: bool) -> None:
    """Write all of the text or none of it. A file with other content needs `overwrite`."""
    path, content = Path(path).expanduser(), text.encode()
    if not overwrite and path.exists() and path.read_bytes() not in (b"", content):
        raise FileExistsError(f"{path} exists. Choose another name, or pass overwrite=True.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
