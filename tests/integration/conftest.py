import json

import datasets
import pytest


@pytest.fixture(scope="module")
def stream_of(tmp_path_factory):
    """Makes a streaming dataset over three files."""
    folder = tmp_path_factory.mktemp("shards")
    for shard in range(3):
        lines = (json.dumps({"i": i}) for i in range(shard * 300, shard * 300 + 300))
        (folder / f"{shard}.jsonl").write_text("\n".join(lines))
    files = sorted(map(str, folder.glob("*.jsonl")))
    return lambda: datasets.Dataset.from_json(files, streaming=True, cache_dir=str(folder))
