"""Hugging Face `datasets`, streaming from local files."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

# Before the import, which reads them. Otherwise it reports each use of a loader over the network.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ.update(USE_TORCH="0", USE_TF="0", USE_JAX="0")  # Or the first read imports them.

import datasets

from benchmarks import corpus

datasets.disable_progress_bars()


def records(paths: Sequence[str]) -> datasets.IterableDataset:
    kind = "parquet" if paths[0].endswith(".parquet") else "json"
    return datasets.load_dataset(kind, data_files=list(paths), split="train", streaming=True)


def rows(
    paths: Sequence[str], read: corpus.Reader, tokenize: corpus.Tokenize, length: int
) -> Iterable[Any]:
    """It has no stage that cuts rows. Its manual's way is a batched `map`, here in NumPy."""
    if read is corpus.read_shard_with_arrow:
        texts = records(paths)
    else:
        texts = datasets.IterableDataset.from_generator(
            lambda: ({"text": text} for path in paths for text in read(path))
        )
    cut = corpus.RowCutter(tokenize, length)
    return texts.map(cut, input_columns="text", batched=True, remove_columns="text")


class Records:
    def __init__(self, paths: Sequence[str], size: int) -> None:
        self._dataset = records(paths)
        self._size = size

    def start(self, state: Any = None) -> Iterator[list[str]]:
        if state is not None:
            self._dataset.load_state_dict(state)
        texts = (record["text"] for record in self._dataset)
        return map(list, zip(*[texts] * self._size))

    def state(self) -> Any:
        return self._dataset.state_dict()
