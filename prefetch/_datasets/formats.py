"""Reads the records of one file, from its start or from a record that it gave before.

A reader yields each record with its bookmark: a checksum and then a position, as a tuple of
integers. Given a bookmark, it begins with that record again, so the caller can see that the file
has not changed. In place of a bad record it yields the error.
"""

import codecs
import io
import itertools
import json
import posixpath
import tarfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from prefetch._batch import foreign
from prefetch._datasets.files import is_hidden

Record = dict[str, Any]
Bookmark = tuple[int, ...]
Columns = list[str] | None
Records = Iterator[tuple[Record | Exception, Bookmark]]

MAX_LINE_BYTES = 64 * 2**20
MAX_SAMPLE_BYTES = 2**30
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_BUFFER_BYTES = 2**16
_NEAR_BYTES = 2**22
_CONVERTED_BYTES = 2**16  # Rows become Python objects in runs that fit the CPU's cache.
_PARQUET_BATCH_BYTES = 2**22
_PARQUET_BATCH_ROWS = 1024

_decode_json = json.JSONDecoder().raw_decode


def _lines(is_json: bool, file: IO[bytes], name: str, columns: Columns, at: Bookmark) -> Records:
    _, offset, first = at or (0, 0, 1)
    lines = _split_lines(file, offset)
    head = [] if offset else list(itertools.islice(lines, 2))
    # In UTF-16 each line end has a NUL beside it, which may fall in the next line.
    if any(data.startswith(_UTF16_MARKS) or b"\0" in data for data, _ in head):
        raise UnicodeError("It has the byte-order mark or the NULs of UTF-16. Save it as UTF-8.")
    for number, (data, start) in enumerate(itertools.chain(head, lines), first):
        record: Any
        try:
            if len(data) > MAX_LINE_BYTES:
                raise ValueError(f"It is longer than the limit of {MAX_LINE_BYTES >> 20} MiB.")
            line = data.decode().removeprefix("\ufeff")
            if not is_json:
                record = {"text": line}
            elif line := line.strip():
                record, end = _decode_json(line)
                if end < len(line):
                    raise json.JSONDecodeError("Extra data", line, end)
                if type(record) is not dict:
                    raise ValueError(f"It is a {type(record).__name__}, not a JSON object.")
            else:
                continue
            if columns is not None:
                record = _select(record, columns)
        except (ValueError, RecursionError) as error:
            record = ValueError(f"{name}, line {number}: {_explain(error)}")
        yield record, (zlib.crc32(data[-256:]), start, number)


def _split_lines(file: Any, offset: int) -> Iterator[tuple[bytes, int]]:
    """Each line without its end, and its offset. One over the limit is cut short."""
    _advance(file, offset)
    if not isinstance(file, io.BufferedIOBase):
        file = io.BufferedReader(file, _BUFFER_BYTES)
    read_line = partial(file.readline, MAX_LINE_BYTES + 2)
    for line in iter(read_line, b""):
        data = line.removesuffix(b"\n").removesuffix(b"\r")
        if b"\r" in data and len(data) <= MAX_LINE_BYTES:
            lengths = map(len, line.splitlines(keepends=True))
            yield from zip(line.splitlines(), itertools.accumulate(lengths, initial=offset))
        elif line != codecs.BOM_UTF8:  # Editors save an empty file as this mark alone.
            yield data, offset
        offset += len(line)
        while len(line) > MAX_LINE_BYTES and not line.endswith(b"\n"):
            line = read_line()
            offset += len(line)


def _advance(file: IO[bytes], offset: int) -> None:
    """A short way is read, which works on servers that have no range requests."""
    if offset > _NEAR_BYTES:
        file.seek(offset)
    elif offset:
        file.read(offset)


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg}: column {error.pos + 1}. Each line must be one whole JSON object."
    if isinstance(error, UnicodeDecodeError):
        return f"Byte {error.start + 1} is not UTF-8. Save the file as UTF-8."
    return str(error)


def _select(record: Any, columns: list[str]) -> Record:
    try:
        return {key: record[key] for key in columns}
    except KeyError as error:
        raise ValueError(f"columns names {error}, but it has only {list(record)}.") from None


def _parquet(file: IO[bytes], name: str, columns: Columns, at: Bookmark) -> Records:
    import pyarrow.parquet

    table = pyarrow.parquet.ParquetFile(
        file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
    )
    if columns is not None:
        _select(dict.fromkeys(table.schema_arrow.names), columns)
    _, first_group, last_row = at or (0, 0, -1)
    for index in range(first_group, table.num_row_groups):
        group = table.metadata.row_group(index)
        checksum = zlib.crc32(f"{group.num_rows} {group.total_byte_size}".encode())
        if last_row >= 0:  # The footer is enough to check a bookmark.
            yield {}, (checksum, index, last_row)
        row, skipped, last_row = 0, last_row + 1, -1
        if skipped == group.num_rows:
            continue
        fitting = _PARQUET_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
        size = min(fitting + 1, _PARQUET_BATCH_ROWS)
        for batch in table.iter_batches(size, [index], columns, use_threads=False):
            batch = batch.select(columns) if columns else batch  # "a" also reads a column "a.b".
            step = _CONVERTED_BYTES * len(batch) // (batch.nbytes + 1) + 1
            for start in range(max(row, skipped), row + len(batch), step):
                for number, record in enumerate(_rows_of(batch.slice(start - row, step)), start):
                    yield record, (checksum, index, number)
            row += len(batch)


def _rows_of(batch: Any) -> list[Record]:
    rows: list[Record] = batch.to_pylist()
    for field, column in zip(batch.schema, batch.columns):
        if hasattr(field.type, "permutation"):  # `to_pylist` flattens a tensor.
            for row, tensor in zip(rows, foreign.to_rows(column, (field.name,))):
                row[field.name] = tensor
    return rows


def _tar(file: IO[bytes], name: str, columns: Columns, at: Bookmark) -> Records:
    _advance(file, at[1] if at else 0)
    with tarfile.TarFile(
        fileobj=file, tarinfo=_strict_headers(), ignore_zeros=True, encoding="utf-8"
    ) as tar:
        for key, members in itertools.groupby(_members(tar), lambda x: _split_name(x.name)[0]):
            record: Record = {"__key__": key}
            start, size, problem = None, 0, ""
            for member in members:
                start = member.offset if start is None else start
                size += member.size
                suffix = _split_name(member.name)[1]
                if size > MAX_SAMPLE_BYTES:
                    problem = f"Its sample is over the limit of {MAX_SAMPLE_BYTES >> 20} MiB."
                elif not member.isfile():
                    problem = "It is a link. Pack with tar --dereference --hard-dereference."
                elif suffix in record:
                    problem = "The shard has it twice."
                elif columns is None or suffix in columns:
                    record[suffix] = tar.extractfile(member).read()  # type: ignore[union-attr]
                if problem:
                    break
            bookmark = (zlib.crc32(key.encode(errors="replace")), start or 0)
            try:
                if problem:
                    raise ValueError(problem)
                yield record if columns is None else _select(record, columns), bookmark
            except ValueError as error:
                yield ValueError(f"{name}, member {member.name}: {error}"), bookmark


def _members(tar: Any) -> Iterator[tarfile.TarInfo]:
    for member in iter(tar.next, None):
        tar.members.clear()  # It would keep every header of the shard.
        if not member.isdir() and not is_hidden(member.name):
            yield member


def _split_name(name: str) -> tuple[str, str]:
    folder, slash, base = posixpath.normpath(name).rpartition("/")
    stem, _, suffix = base.partition(".")
    return folder + slash + stem, suffix.lower()


def _strict_headers() -> type[tarfile.TarInfo]:
    """`tarfile` takes a missing or damaged header for the end of the archive."""

    class Header(tarfile.TarInfo):
        may_end = False  # Only after a block of zeros.

        @classmethod
        def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
            may_end, cls.may_end = cls.may_end, False
            try:
                return super().fromtarfile(tar)
            except tarfile.HeaderError as error:
                cls.may_end = isinstance(error, tarfile.EOFHeaderError)  # type: ignore[attr-defined]
                if cls.may_end or (may_end and isinstance(error, tarfile.EmptyHeaderError)):  # type: ignore[attr-defined]
                    raise
                raise tarfile.ReadError(f"No valid tar header at byte {tar.offset}") from None

    return Header


READERS: dict[str, Callable[[IO[bytes], str, Columns, Bookmark], Records]] = {
    "jsonl": partial(_lines, True),
    "parquet": _parquet,
    "tar": _tar,
    "text": partial(_lines, False),
}
