"""Finds files and opens them, local or remote, through fsspec."""

import contextlib
import glob
import os
import posixpath
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

_FORMATS = {
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["txt", "text"], "text"),
    "tar": "tar",
}
_COMPRESSIONS = {
    "gz": "gzip",
    "bz2": "bz2",
    "xz": "xz",
    "zst": "zstd",
    "zstd": "zstd",
    "lz4": "lz4",
}


class File(NamedTuple):
    """A file to read. `name` is its path without a URL's query, which may hold a signature."""

    filesystem: Any
    path: str
    name: str
    format: str
    compression: str | None

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Its bytes, decompressed."""
        from fsspec.compression import compr

        with self.filesystem.open(self.path, "rb") as raw:
            if self.compression and getattr(raw, "size", None) == 0:
                raise EOFError("It is empty, and even an empty compressed file has a header.")
            with compr[self.compression](raw, mode="rb") if self.compression else raw as file:
                yield file


def find(files: object, format: str | None) -> list[File]:
    """The files in the order given, with the matches of each glob sorted."""
    patterns = files if isinstance(files, list | tuple) else [files]
    if not patterns:
        raise ValueError("files is an empty list. Pass at least one path, URL or glob.")
    return [file for pattern in patterns for file in _matches(pattern, format)]


def _matches(pattern: object, format: str | None) -> list[File]:
    import fsspec

    if not isinstance(pattern, str | os.PathLike):
        raise TypeError(
            f"files must be a path, URL or glob, or a list of them, not {type(pattern).__name__}. "
            "Every host and run needs the same order, so pass sorted(paths)."
        )
    # A cloud path's `str` is its URL, where `os.fspath` could download it.
    filesystem, path = fsspec.url_to_fs(
        pattern.path if type(pattern) is os.DirEntry else str(pattern)
    )
    name = _without_query(path)
    is_glob = glob.has_magic(name)
    if (is_glob or "local" in filesystem.protocol) and not filesystem.isfile(path):
        if not is_glob and filesystem.isdir(path):
            raise IsADirectoryError(f"{name} is a folder. Pass a glob, such as '{name}/*.jsonl'.")
        found = filesystem.glob(path, detail=True) if is_glob else {}
        paths = [x for x in sorted(found) if found[x]["type"] != "directory" and not is_hidden(x)]
        if not paths:
            raise FileNotFoundError(f"No file matches {name}.")
        return [_file(filesystem, each, format) for each in paths]
    return [_file(filesystem, path, format)]


def _file(filesystem: Any, path: str, format: str | None) -> File:
    import fsspec

    name = _without_query(path)
    suffixes = posixpath.basename(name).lower().replace(".tgz", ".tar.gz").split(".")[1:]
    if suffixes[-1:] == ["zip"]:
        raise ValueError(f"{name} is a zip archive. Name its members: 'zip://*.jsonl::{name}'.")
    compression = (
        _COMPRESSIONS[suffixes.pop()] if suffixes and suffixes[-1] in _COMPRESSIONS else None
    )
    if compression not in fsspec.available_compressions():
        package = "backports.zstd" if compression == "zstd" else compression
        raise ImportError(f"{name} is compressed with {compression}. Run: pip install {package}")
    format = format or _FORMATS.get(suffixes[-1] if suffixes else "")
    if format is None:
        raise ValueError(
            f"The suffix of {name} does not say its format. Pass format='jsonl', 'parquet', 'tar' "
            "or 'text', or narrow the glob. For CSV, use ArrayDataset.from_table."
        )
    return File(filesystem, path, name, format, compression)


def _without_query(path: str) -> str:
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def is_hidden(path: str) -> bool:
    """macOS leaves `._name` and `.DS_Store` beside data, and Spark leaves `.name.crc`."""
    return posixpath.basename(path).startswith(".")
