"""tf.data as its performance guide advises: parallel maps, vectorised where they can be, and
`prefetch`, all under `AUTOTUNE`. `as_numpy_iterator` hands its tensors over with no copy."""

import base64
import json
import os
import pathlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Before the import, which reads it.

import jax
import numpy as np
import tensorflow as tf

from benchmarks import by_hand, data, devices
from benchmarks.harness import Source

tf.config.set_visible_devices([], "GPU")  # It is JAX's.

Dataset = tf.data.Dataset
AUTOTUNE = tf.data.AUTOTUNE


def hand_over(source: Source, size: int) -> Iterable[Any]:
    items = Dataset.from_generator(source, output_signature=tf.TensorSpec((), tf.int64))
    return items.prefetch(size).as_numpy_iterator()


def transfer(source: Source) -> Iterator[Any]:
    specs = jax.tree.map(lambda x: tf.TensorSpec(x.shape, x.dtype), next(iter(source())))
    batches = Dataset.from_generator(source, output_signature=specs)
    return by_hand.on_thread(map(devices.put, _prefetched(batches)))


def gather(arrays: data.Arrays, size: int, threads: int) -> Iterator[Any]:
    indices = Dataset.from_tensor_slices(np.stack(data.index_batches(len(arrays), size)))
    return _placed(_gathered(indices.repeat(), (arrays.inputs, arrays.labels)))


def one_by_one(arrays: data.Arrays, size: int) -> Iterator[Any]:
    """It slices the examples itself, with no call into Python."""
    examples = Dataset.from_tensor_slices((arrays.inputs, arrays.labels))
    return _placed(examples.shuffle(len(arrays)).repeat().batch(size))


def split(arrays: Any, indices: np.ndarray, size: int) -> Source:
    """Each epoch shuffles the indices in one operation, and a batch is one gather."""
    epoch = Dataset.from_tensors(indices).map(tf.random.shuffle)
    batches = epoch.flat_map(
        lambda order: Dataset.range(0, len(indices), size).map(lambda i: order[i : i + size])
    )
    return _gathered(batches, arrays).prefetch(AUTOTUNE).as_numpy_iterator


class Processes:
    """It has no processes. A Python dataset runs on its threads, a batch for each call."""

    def __init__(self, dataset: data.Dataset, size: int, workers: int) -> None:
        def read(indices: np.ndarray) -> tuple[np.ndarray, ...]:
            return data.read_one_by_one(dataset, indices)

        dtypes = [np.asarray(field).dtype for field in dataset[0]]
        self._batches = (
            _shuffled(len(dataset))
            .batch(size)
            .map(
                lambda indices: tuple(tf.numpy_function(read, [indices], dtypes, stateful=False)),
                num_parallel_calls=workers,
            )
        )

    def epoch(self) -> Iterator[Any]:
        return _placed(self._batches, 2)

    def for_ever(self) -> Iterator[Any]:
        return _placed(self._batches.repeat(), 2)


def jpeg_crops(dataset: Any, size: int) -> Iterator[Any]:
    """Decodes only the crop, with the same shortcuts as the other runners' decoder."""
    paths, boxes = tf.constant(dataset.paths), tf.constant(dataset.boxes)

    def read(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        file = tf.io.read_file(paths[index % len(dataset.paths)])
        crop = tf.io.decode_and_crop_jpeg(
            file, boxes[index], channels=3, fancy_upscaling=False, dct_method="INTEGER_FAST"
        )
        return tf.cast(tf.image.resize(crop, (dataset.side, dataset.side)), tf.uint8), index

    return _mapped(read, len(dataset), size)


def shifts(dataset: Any, size: int) -> Iterator[Any]:
    pixels, choices = tf.constant(dataset.pixels), tf.constant(dataset.choices)

    def read(index: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        top, left, flips = tf.unstack(choices[index])
        padded = tf.pad(pixels[index], [(4, 4), (4, 4), (0, 0)])
        image = tf.slice(padded, [top, left, 0], [32, 32, 3])
        return tf.cond(flips > 0, lambda: tf.reverse(image, [1]), lambda: image), index

    return _mapped(read, len(dataset), size)


class Records:
    """It has no JSON parser, so the lines of each batch are parsed as they leave it."""

    def __init__(self, paths: Sequence[str], size: int) -> None:
        lines = Dataset.from_tensor_slices(list(paths)).interleave(tf.data.TextLineDataset, 4)
        self._iterator = iter(lines.batch(size))
        self._checkpoint = tf.train.Checkpoint(iterator=self._iterator)

    def start(self, state: Mapping[str, str] | None = None) -> Iterator[list[str]]:
        if state is not None:
            with tempfile.TemporaryDirectory() as directory:
                for name, text in state.items():
                    pathlib.Path(directory, name).write_bytes(base64.b64decode(text))
                self._checkpoint.read(f"{directory}/state")
        return ([json.loads(line)["text"] for line in batch.numpy()] for batch in self._iterator)

    def state(self) -> dict[str, str]:
        with tempfile.TemporaryDirectory() as directory:
            self._checkpoint.write(f"{directory}/state")
            files = pathlib.Path(directory).iterdir()
            return {file.name: base64.b64encode(file.read_bytes()).decode() for file in files}


def _shuffled(length: int) -> tf.data.Dataset:
    return Dataset.range(length, output_type=tf.int32).shuffle(length)


def _mapped(read: Any, length: int, size: int) -> Iterator[Any]:
    """It fuses the map with the batch. The order is left free, which is its fastest."""
    examples = _shuffled(length).repeat().map(read, AUTOTUNE, deterministic=False)
    return _placed(examples.batch(size, drop_remainder=True))


def _gathered(indices: tf.data.Dataset, arrays: Any) -> tf.data.Dataset:
    tensors = jax.tree.map(tf.constant, arrays)
    return indices.map(lambda rows: jax.tree.map(lambda x: tf.gather(x, rows), tensors), AUTOTUNE)


def _prefetched(batches: tf.data.Dataset, ahead: int = AUTOTUNE) -> Iterator[Any]:
    return batches.prefetch(ahead).as_numpy_iterator()


def _placed(batches: tf.data.Dataset, ahead: int = AUTOTUNE) -> Iterator[Any]:
    return by_hand.on_thread(map(devices.split_and_put, _prefetched(batches, ahead)))
