"""Shards of real text, and the readers and tokeniser that every runner uses."""

import json
import pathlib
import pydoc_data.topics
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

Row = dict[str, np.ndarray]
Reader = Callable[[str], Iterable[str]]
Tokenize = Callable[[Sequence[str]], list[np.ndarray]]

TEXTS_AT_ONCE = 1000  # As in a batched `map` of Hugging Face's.
SUFFIXES = {"JSON Lines": ".jsonl", "Parquet": ".parquet"}
_VOCABULARY = 8000


def documents() -> list[str]:
    """Python's `help()` pages, cut into documents of four paragraphs."""
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    return ["\n".join(paragraphs[i : i + 4]) for i in range(0, len(paragraphs), 4)]


def write_shard(path: pathlib.Path, texts: Sequence[str]) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path, row_group_size=1000)
    else:
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def read_shard(path: str) -> Iterator[str]:
    with open(path) as lines:
        for line in lines:
            yield json.loads(line)["text"]


def read_shard_with_arrow(path: str) -> list[str]:
    """The parser of Hugging Face's own JSON loader."""
    import pyarrow.json  # It comes with that peer.

    return pyarrow.json.read_json(path)["text"].to_pylist()


def train_tokenizer(texts: Sequence[str]) -> Tokenize:
    """Byte-level BPE, as GPT-2's, on many texts at once."""
    import tokenizers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, _VOCABULARY, show_progress=False)
    encode = tokenizers.Tokenizer.from_str(tokenizer.to_str()).encode_batch_fast

    def tokenize(texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(encoding.ids, np.int32) for encoding in encode(texts)]

    return tokenize


class RowCutter:
    """`chunk` by hand, for a list of texts at a time. What is left over begins the next row."""

    def __init__(self, tokenize: Tokenize, length: int) -> None:
        self._tokenize = tokenize
        self._length = length
        self._tokens = np.zeros(0, np.int32)
        self._starts = np.zeros(0, bool)

    def __call__(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        pieces = self._tokenize(texts)
        tokens = np.concatenate([self._tokens, *pieces])
        starts = np.zeros(len(tokens), bool)
        starts[: len(self._starts)] = self._starts
        starts[len(self._tokens) + np.cumsum([0, *map(len, pieces[:-1])])] = True
        end = len(tokens) - len(tokens) % self._length
        self._tokens = tokens[end:]
        self._starts = starts[end:]
        starts = starts[:end].reshape(-1, self._length)
        starts[:, 0] = True
        places = np.arange(self._length, dtype=np.int32)
        return {
            "tokens": tokens[:end].reshape(-1, self._length),
            "tokens_segment_ids": starts.cumsum(1, dtype=np.int32),
            "tokens_positions": places - np.maximum.accumulate(starts * places, 1),
        }
