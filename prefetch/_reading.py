"""`read`: a list of files, split among hosts, shuffled and interleaved."""

import contextlib
import dataclasses
import importlib.util
import os
import zlib
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any, Literal

from prefetch import _checks
from prefetch._datasets import formats
from prefetch._datasets.files import File, find
from prefetch._datasets.formats import Bookmark, Columns, Record
from prefetch._devices.hosts import Hosts
from prefetch._errors import ResumeError
from prefetch._pipeline import Pipeline
from prefetch._runtime.epochs import BasePipeline, Epochs, assemble, epochs_of, stage_of
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import resumable
from prefetch._stages.skipping import BadRecord
from prefetch._state.cursor import Cursor, Pairs, epoch_of, pop

FilePattern = str | os.PathLike[str]


def read(
    files: FilePattern | Sequence[FilePattern],
    *,
    format: Literal["jsonl", "parquet", "tar", "text"] | None = None,
    columns: Sequence[str] | None = None,
    shuffle_files: bool = False,
    seed: int = 0,
    hosts: Hosts | None = None,
    cycle: int = 1,
    workers: int | Literal["auto"] = 0,
    max_errors: int = 0,
) -> Pipeline[Record]:
    """The records of JSON Lines, Parquet, tar or text files, local or remote, as dicts.

    Examples:
        >>> import fsspec
        >>> _ = fsspec.filesystem("memory").pipe("poem/1.txt", b"Roses\\nViolets\\n")
        >>> list(prefetch.read("memory://poem/*.txt"))
        [{'text': 'Roses'}, {'text': 'Violets'}]

    It needs the extra `files`. A resume opens only the files that were open, at the saved record.
    A compressed file is decompressed up to there. The resume checks the files' names and each open
    file's last record, and sees no other edit.

    In a tar, a record is the adjacent members whose base names agree up to the first dot, and
    names that begin with a dot are left out. In text, a blank line is a record, and a lone CR ends
    a line. A line may have 64 MiB, and a tar's record 1 GiB. A file with only CR line ends counts
    as one line for that limit. A file with a NUL in its first two lines is taken for UTF-16, and
    raises.

    Args:
        files: A path, URL or glob, or a list of them. A glob is expanded once, here. Its matches
            are sorted, and leave out names that begin with a dot.
        format: By default, each file's suffix says. Compression always comes from the suffix.
        columns: The keys to keep. A record that lacks one is a bad record.
        shuffle_files: Whether to read the files in a new order in each epoch.
        seed: Sets those orders.
        hosts: Each host reads every `hosts.count`-th file, the same ones in every epoch.
        cycle: How many files take turns, a record at a time.
        workers: Threads that open and read files ahead. The order does not depend on them.
        max_errors: How many bad records to log and skip in an epoch. The rest of a file that
            cannot be read counts as one.

    Raises:
        FileNotFoundError: If a glob or a local path matches no file.
        ValueError: If there are fewer files than hosts.
    """
    if format is not None:
        _checks.one_of("format", format, *formats.READERS)
    kept = _checked_columns(columns)
    seed = _checks.seed(seed)
    _require("fsspec")
    found = find(files, format)
    if any(file.format == "parquet" for file in found):
        _require("pyarrow")

    # Names below the common folder, so that a state resumes where the data lies elsewhere.
    paths = [file.name.split("/") for file in found]
    depth = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071
    names = ["/".join(path[depth:]) for path in paths]
    listed = Pipeline(list(enumerate(names)), name="files")
    if hosts is not None:
        listed = listed.for_host(hosts)
        if len(found) < hosts.count:
            raise ValueError(
                f"{hosts.count} hosts cannot share {len(found)} files. Write more files, or split "
                "by record with read(files).for_host(hosts)."
            )
    if shuffle_files:
        listed = listed.shuffle(len(found), seed=seed)
    open_file = partial(_open, found, kept)
    stage = stage_of(listed.interleave(open_file, cycle, workers=workers, max_errors=max_errors))

    checksum = zlib.crc32("\n".join(names).encode(errors="replace"))
    description = f"read({len(found)} files, checksum of names={checksum:08x}, cycle={cycle})"
    stage = dataclasses.replace(
        stage,
        name="read",
        order=dataclasses.replace(stage.order, description=description),
        output=stage.output._replace(share=stage_of(listed).output.share),
    )
    pipeline: Pipeline[Record] = Pipeline.__new__(Pipeline)
    assemble(pipeline, stage, epochs_of(listed))
    return pipeline


def _checked_columns(columns: Any) -> Columns:
    if columns is None:
        return None
    names = [] if isinstance(columns, str) or not hasattr(columns, "__iter__") else list(columns)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"columns must be a list of one or more names, not {columns!r}.")
    return list(dict.fromkeys(names))


def _require(module: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise ImportError(f"read needs {module}. Run: pip install 'jax-prefetch[files]'")


def _open(files: list[File], columns: Columns, entry: tuple[int, str]) -> Any:
    """A pipeline of one file's records, whose cursor is the reader's bookmark."""

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        return _records(scope, files[entry[0]], columns, epoch_of(cursor), pop(cursor, ())[1])

    of_file = BasePipeline()
    assemble(of_file, Stage("file", run, order=resumable("file")), Epochs())
    return of_file


def _records(
    scope: Scope, file: File, columns: Columns, epoch: int, saved: Bookmark
) -> Generator[tuple[Any, Cursor], None, None]:
    try:
        with file.open() as opened:
            records: Any = formats.READERS[file.format](opened, file.name, columns, saved)
            with contextlib.closing(records):
                if saved and next(records, (None, None))[1] != tuple(saved):
                    scope.context.resume_differs(
                        f"{file.name} has changed before the saved position. Restore it"
                    )
                for record, bookmark in records:
                    yield record if type(record) is dict else BadRecord(record), (epoch, bookmark)
    except ResumeError:
        raise
    except FileNotFoundError:
        raise FileNotFoundError(f"{file.name} does not exist.") from None
    except Exception as error:
        is_damage = file.format in ("tar", "parquet") or isinstance(error, EOFError)
        hint = " It may be truncated or damaged." if is_damage else ""
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"Cannot read {file.name}: {str(error).rstrip('.')}.{hint}") from error
