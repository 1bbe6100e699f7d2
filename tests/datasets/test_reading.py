import bz2
import gzip
import io
import itertools
import json
import lzma
import shutil
import tarfile
import tracemalloc

import pytest

import prefetch
from prefetch import Hosts
from prefetch._datasets import files, formats
from tests.support import via_json

RECORDS = [{"i": i, "text": f"caf\xe9\u2028 {i}"} for i in range(5)]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
CLEAN = "".join(line + "\n" for line in LINES).encode()
SAMPLES = [{"__key__": f"v1.0/{i}", "seg.png": bytes(600 * i), "cls": b"%d" % i} for i in range(4)]
MEMBERS = [(f"{x['__key__']}.{key}", x[key]) for x in SAMPLES for key in ("seg.png", "cls")]


def packed(members):
    """Data of None makes a folder, and a string makes a link."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            if isinstance(data, bytes):
                info.size = len(data)
            else:
                info.type, info.linkname = (
                    (tarfile.SYMTYPE, data) if data else (tarfile.DIRTYPE, "")
                )
            tar.addfile(info, io.BytesIO(data) if info.size else None)
    return file.getvalue()


@pytest.fixture
def write(tmp_path):
    def write(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.fixture
def shards(write, tmp_path):
    for shard in range(6):
        write(f"{shard}.jsonl", b"".join(b'{"i": %d}\n' % (10 * shard + i) for i in range(3)))
    return f"{tmp_path}/*.jsonl"


def ids(records):
    return [record["i"] for record in records]


def assert_resumes_anywhere(build, expected):
    stream = iter(build())
    for done in range(len(expected) + 1):
        assert list(build().iterate(via_json(stream.state()))) == expected[done:]
        next(stream, None)


SAVED = {
    "a.jsonl": CLEAN,
    "bom.jsonl": b"\xef\xbb\xbf" + CLEAN,
    "crlf.ndjson": CLEAN.replace(b"\n", b"\r\n"),
    "cr.jsonl": CLEAN.replace(b"\n", b"\r"),
    "blank.jsonl": b"\n" + CLEAN.replace(b"\n", b"\n \t\r\n\n"),
    "no end.jsonl": CLEAN[:-1],
    "copy [1].jsonl": CLEAN,
    "A.JSONL.GZ": gzip.compress(CLEAN[:40]) + gzip.compress(CLEAN[40:]),
    "a.json.bz2": bz2.compress(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN, preset=0),
}


@pytest.mark.parametrize("name", SAVED)
def test_json_lines_as_people_save_them(name, write):
    path = write(name, SAVED[name])
    assert_resumes_anywhere(lambda: prefetch.read(path), RECORDS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.tar", "a.tar.gz"])
def test_a_resume_far_into_a_file_seeks(name, write, monkeypatch):
    monkeypatch.setattr(formats, "_NEAR_BYTES", 0)
    data, expected = (packed(MEMBERS), SAMPLES) if "tar" in name else (CLEAN, RECORDS)
    path = write(name, gzip.compress(data) if name.endswith("gz") else data)
    assert_resumes_anywhere(lambda: prefetch.read(path), expected)


def test_text_keeps_blank_lines_and_spaces(write):
    path = write("a.data", "\ufeff a \r\n\nb\x0c\x85c\nd".encode())
    expected = [{"text": text} for text in (" a ", "", "b\x0c\x85c", "d")]
    assert_resumes_anywhere(lambda: prefetch.read(path, format="text"), expected)


UNTIDY = [("./v1.0", None), ("./.DS_Store", b"x")]
for name, data in MEMBERS:
    UNTIDY += [(name.replace("/", "/._"), b"x"), ("./" + name.replace("png", "PNG"), data)]
TARS = {
    "a.tar": packed(MEMBERS),
    "a.tgz": gzip.compress(packed(MEMBERS)),
    "joined.tar": packed(MEMBERS[:4]) + packed(MEMBERS[4:]),
    "untidy.tar": packed(UNTIDY),
}


@pytest.mark.parametrize("name", TARS)
def test_tar_shards(name, write):
    path = write(name, TARS[name])
    assert_resumes_anywhere(lambda: prefetch.read(path), SAMPLES)
    assert list(prefetch.read(path, columns=["cls"])) == [{"cls": x["cls"]} for x in SAMPLES]


def test_a_tar_that_is_cut_anywhere_is_an_error_after_whole_samples(write):
    whole = TARS["a.tar"]
    for end in range(0, len(whole.rstrip(b"\0")) + 512, 256):
        got = []
        with pytest.raises(ValueError, match=r"cut\.tar.*truncated"):
            got.extend(prefetch.read(write("cut.tar", whole[:end])))
        assert got == SAMPLES[: len(got)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"i": ', "column 6"),
        (b"[1]", "list"),
        (b'{"i": "\xe9"}', "UTF-8"),
        (b'{"j": 1}', r"'i'.*\['j'\]"),
        (b"x" * 25_000, "limit"),
        (b"x" * 10_001, "limit"),
        (b"[" * 9999, "recursion|column"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_named_or_skipped(line, message, write, monkeypatch):
    monkeypatch.setattr(formats, "MAX_LINE_BYTES", 10_000)
    path = write("a.jsonl", b'{"i": 0}\n\n' + line + b'\r\n{"i": 1}\n{"i": 2}')
    stream = iter(prefetch.read(path, columns=["i"]))
    assert next(stream) == {"i": 0}
    with pytest.raises(ValueError, match=rf"a\.jsonl, line 3: .*({message})"):
        next(stream)
    expected = [{"i": i} for i in range(3)]
    assert_resumes_anywhere(lambda: prefetch.read(path, columns=["i"], max_errors=1), expected)


@pytest.mark.parametrize(
    ("extra", "message"),
    [([("b.x", b"1")] * 2, "twice"), ([("b.x", "a.x")], "link"), ([("b.x", bytes(99))], "limit")],
)
def test_a_bad_member_is_named_or_skipped(extra, message, write, monkeypatch):
    monkeypatch.setattr(formats, "MAX_SAMPLE_BYTES", 50)
    path = write("a.tar", packed([("a.x", b"1"), *extra, ("b.y", b"2"), ("c.x", b"3")]))
    with pytest.raises(ValueError, match=rf"a\.tar, member b\.x: .*{message}"):
        list(prefetch.read(path))
    assert [x["__key__"] for x in prefetch.read(path, max_errors=1)] == ["a", "c"]


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_records_and_files_share_one_budget(workers, shards, write):
    write("1.jsonl", b'{"i": 10}\nbad\nbad\n{"i": 11}\n')
    paths = [write("cut.jsonl.gz", gzip.compress(CLEAN)[:20]), shards]

    def build(most=3):
        return prefetch.read(paths, cycle=2, workers=workers, max_errors=most).shuffle(4)

    stream = iter(build())
    records = list(stream)
    assert len(records) == 17 and sum(stage.skips for stage in stream.report().stages) == 3
    assert_resumes_anywhere(build, records)
    with pytest.raises(ValueError, match="line 3"):
        list(build(2))


def test_hosts_keep_their_files_and_each_epoch_has_its_own_order(shards):
    assert ids(prefetch.read(shards, cycle=2))[:7] == [0, 10, 1, 11, 2, 12, 20]
    for index in range(2):
        records = prefetch.read(shards, hosts=Hosts(index, 2), shuffle_files=True).repeat(6)
        firsts = ids(records)[::3]
        epochs = {tuple(firsts[i : i + 3]) for i in range(0, 18, 3)}
        assert len(epochs) > 1
        assert {frozenset(x) for x in epochs} == {frozenset(range(10 * index, 60, 20))}
    with pytest.raises(ValueError, match="7 hosts cannot share 6 files"):
        prefetch.read(shards, hosts=Hosts(0, 7))
    stream = iter(prefetch.read(shards, hosts=Hosts(0, 2)))
    next(stream)
    with pytest.raises(ValueError, match="host"):
        list(prefetch.read(shards, hosts=Hosts(0, 3)).iterate(stream.state()))


def saved_after(count, pipeline):
    with iter(pipeline) as stream:
        list(itertools.islice(stream, count))
        return via_json(stream.state())


def test_a_split_by_record_skips_bad_records_and_resumes_on_other_hosts(shards, write):
    write("0.jsonl", b'{"i": 0}\nbad\n{"i": 1}\n{"i": 2}\n')
    records = prefetch.read(shards, max_errors=1)
    state = saved_after(2, records.for_host(Hosts(1, 2)))
    rest = [ids(records.for_host(Hosts(i, 3)).iterate(state)) for i in range(3)]
    assert rest == [ids(records)[4 + i :: 3] for i in range(3)]


def test_a_resume_opens_only_the_open_files_wherever_they_now_lie(shards, tmp_path, monkeypatch):
    state = saved_after(8, prefetch.read(shards, cycle=2))
    moved = shutil.copytree(tmp_path, tmp_path / "moved")
    opened, open_file = [], files.File.open
    monkeypatch.setattr(files.File, "open", lambda x: opened.append(x.name[-7]) or open_file(x))
    resumed = prefetch.read(moved / "*.jsonl", cycle=2).iterate(state)
    assert ids(itertools.islice(resumed, 2)) == [21, 31] and opened == ["2", "3"]


def test_a_resume_on_other_data_is_an_error_that_is_not_skipped(shards, write):
    state = saved_after(2, prefetch.read(shards))
    write("0.jsonl", b'{"i": 0}\n{"i": 1}\n{"i": "mended"}\n')
    assert next(prefetch.read(shards).iterate(state)) == {"i": "mended"}
    for data in (b'{"i": 1}\n{"i": 0}\n{"i": 2}\n', b""):
        write("0.jsonl", data)
        with pytest.raises(ValueError, match=r"0\.jsonl has changed"):
            next(prefetch.read(shards, max_errors=5).iterate(state))
    write("5.jsonl", b"").rename(write("6.jsonl", b""))
    with pytest.raises(ValueError, match="names"):
        prefetch.read(shards).iterate(state)


def test_a_glob_leaves_out_folders_and_hidden_files(shards, write, tmp_path):
    write("._0.jsonl", b"\0")
    (tmp_path / "old.jsonl").mkdir()
    assert len(ids(prefetch.read(shards))) == 18


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: prefetch.read(x / "*.tar"), FileNotFoundError, r"No file matches.*\*\.tar"),
        (lambda x: prefetch.read(x / "b.txt", max_errors=1), FileNotFoundError, "b.txt"),
        (lambda x: prefetch.read(x), IsADirectoryError, "glob"),
        (lambda x: prefetch.read([]), ValueError, "empty"),
        (lambda x: prefetch.read(x.glob("*")), TypeError, "sorted"),
        (lambda x: prefetch.read(x / "a.csv"), ValueError, "format="),
        (lambda x: prefetch.read(x / "a.csv", format="csv"), ValueError, "format must"),
        (lambda x: prefetch.read(x / "a.zip", format="text"), ValueError, "zip://"),
        (lambda x: prefetch.read(x / "a.txt", columns="text"), TypeError, "list"),
        (lambda x: list(prefetch.read(x / "a.txt")), ValueError, "a.txt.*UTF-16"),
        (lambda x: list(prefetch.read(x / "a.txt.gz")), ValueError, "a.txt.gz.*truncated"),
    ],
)
def test_errors_name_the_cause(call, error, message, write, tmp_path):
    for name in ("a.csv", "a.zip", "a.txt.gz"):
        write(name, b"")
    write("a.txt", "a\n".encode("utf-16"))
    with pytest.raises(error, match=message):
        call(tmp_path)


@pytest.mark.parametrize("name", ["a.txt.gz", "a.tar.gz"])
def test_memory_does_not_grow_with_the_file(name, write):
    members = [(f"{i}.x", b"") for i in range(3000)]
    data = packed(members) if "tar" in name else (b"x" * 999 + b"\n") * 3000
    records = prefetch.read(write(name, gzip.compress(data, 1)))
    tracemalloc.start()
    try:
        assert sum(1 for _ in records) == 3000 and tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ['{"a": 1}\n', "a", "\nb\n", "\u0434\u0430\n\u0434\u0430"])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_utf16_with_no_mark_raises_before_any_record(name, text, encoding, write, tmp_path):
    write(name, text.encode(encoding))
    with pytest.raises(ValueError, match=f"{name}.*UTF-16"):
        next(iter(prefetch.read(tmp_path / name)))


@pytest.mark.parametrize(("text", "lines"), [("", []), ("\n", [""]), ("a", ["a"])])
def test_a_utf8_mark_adds_no_record(text, lines, write, tmp_path):
    write("a.txt", text.encode("utf-8-sig"))
    assert [record["text"] for record in prefetch.read(tmp_path / "a.txt")] == lines
