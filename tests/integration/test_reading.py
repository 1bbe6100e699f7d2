import datetime
import http.server
import threading

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import prefetch
from prefetch._datasets import formats
from tests.datasets.test_reading import (
    CLEAN,
    RECORDS,
    SAMPLES,
    TARS,
    assert_resumes_anywhere,
    ids,
    saved_after,
)

ROWS = [
    {"i": i, "id": 2**53 + 1 if i else None, "at": {"xy": [i]}, "day": datetime.date(2024, 1, 1)}
    for i in range(11)
]


@pytest.fixture
def parquet(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "_PARQUET_BATCH_ROWS", 3)
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=4)
    return tmp_path / "a.parquet"


def test_parquet_rows_are_exact(parquet):
    assert_resumes_anywhere(lambda: prefetch.read(parquet), ROWS)
    first = next(iter(prefetch.read(parquet, columns=["at", "i"])))
    assert list(first.items()) == [("at", {"xy": [0]}), ("i", 0)]
    with pytest.raises(ValueError, match=r"a\.parquet.*'txt'.*\['i', 'id'"):
        list(prefetch.read(parquet, columns=["txt"]))


def test_a_tensor_column_keeps_its_shape(tmp_path):
    x = np.arange(12).reshape(2, 2, 3).transpose(0, 2, 1)
    table = pa.table({"x": pa.FixedShapeTensorArray.from_numpy_ndarray(x)})
    pq.write_table(table, tmp_path / "a.parquet")
    assert np.array_equal([row["x"] for row in prefetch.read(tmp_path / "a.parquet")], x)


@pytest.mark.parametrize("done", [8, 9])
def test_a_resume_leaves_earlier_row_groups_unread(parquet, done):
    state = saved_after(done, prefetch.read(parquet))
    end = pq.read_metadata(parquet).row_group(2).column(0).dictionary_page_offset
    parquet.write_bytes(b"PAR1" + bytes(end - 4) + parquet.read_bytes()[end:])
    assert list(prefetch.read(parquet).iterate(state)) == ROWS[done:]
    with pytest.raises(OSError, match=r"a\.parquet"):
        list(prefetch.read(parquet))


def test_a_truncated_parquet_file_is_one_error(parquet, tmp_path):
    (tmp_path / "b.parquet").write_bytes(parquet.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"b\.parquet.*truncated"):
        list(prefetch.read(tmp_path / "*.parquet"))
    assert list(prefetch.read(tmp_path / "*.parquet", max_errors=1)) == ROWS


def test_zstandard(tmp_path):
    with fsspec.open(path := tmp_path / "a.jsonl.zst", "wb", compression="zstd") as file:
        file.write(CLEAN)
    assert_resumes_anywhere(lambda: prefetch.read(path), RECORDS)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(ValueError, match="truncated"):
        list(prefetch.read(path))


@pytest.fixture(params=[True, False], ids=["ranges", "no ranges"])
def url(request, tmp_path, monkeypatch):
    """Serves `tmp_path` on loopback."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.SimpleHTTPRequestHandler):
        def __init__(self, *args):
            super().__init__(*args, directory=tmp_path)

        def do_GET(self):
            if not request.param or "Range" not in self.headers:
                return super().do_GET()
            start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            data = (tmp_path / self.path[1:].partition("?")[0]).read_bytes()[start : last + 1]
            self.send_response(206)
            self.send_header("Content-Length", len(data))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
        thread.join()


def test_remote_files(url, parquet, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(CLEAN)
    for name in ("a.tar", "a.tgz"):
        (tmp_path / name).write_bytes(TARS[name])
    urls = [f"{url}/{name}" for name in ("a.jsonl?signature=a.b", "*.parquet", "a.tar", "a.tgz")]
    assert_resumes_anywhere(lambda: prefetch.read(urls), RECORDS + ROWS + SAMPLES * 2)
    assert ids(prefetch.read(urls[:2], cycle=2, workers=2))[:4] == [0, 0, 1, 1]
    with pytest.raises(FileNotFoundError, match=r"/b\.jsonl"):
        list(prefetch.read(f"{url}/b.jsonl"))
