"""Pipelines of one stage, as plain calls."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import jax

from prefetch import _checks
from prefetch._batch.sharding import Devices
from prefetch._devices.mesh import PMAP_AXIS
from prefetch._devices.placement import Keys, Placement
from prefetch._pipeline import Pipeline, placed
from prefetch._runtime.epochs import epochs_of, stage_of
from prefetch._stages import flow, generators
from prefetch._stream import Stream
from prefetch._types import Batch

T = TypeVar("T")


def py_prefetch(
    iterable_function: Callable[[], Iterable[T]] | Iterable[T],
    buffer_size: int = 5,
    *,
    thread_name: str | None = None,
    timeout: float | None = None,
    copy: bool | None = None,
) -> Stream[T]:
    """Runs any generator on a background thread, and delivers its items and its exceptions.

    Examples:
        >>> def squares():
        ...     for i in range(4):
        ...         yield i * i
        >>> list(prefetch.py_prefetch(squares))
        [0, 1, 4, 9]

    Args:
        iterable_function: A function that returns an iterable, which is called on the background
            thread; or any iterable. Items may be any objects. If you keep an iterator and wrap it
            again, the new stream starts with the items that this one had read ahead. That raises
            for an iterator that can be rewound, as with `seek`, unless it is a file at position 0.
        buffer_size: The most items to read ahead, the one being made included.
        thread_name: The name of the thread.
        timeout: Seconds to wait for an item before raising `TimeoutError`.
        copy: By default, whatever the source could still change is copied, so it may reuse a
            buffer. False promises that it changes nothing, and True copies every array. `Pipeline`
            has the details.
    """
    size = _checks.integer("buffer_size", buffer_size, 1)
    _checks.optional_text("thread_name", thread_name)
    if generators.is_generator(iterable_function):
        source, epochs = generators.with_copy(generators.source(iterable_function), copy), None
    else:
        pipeline = Pipeline(iterable_function, copy=copy)
        source, epochs = stage_of(pipeline), epochs_of(pipeline)
    buffer = flow.buffer(source, "py_prefetch", size, _checks.timeout(timeout), thread_name)
    return Stream(buffer, epochs)


def prefetch_to_device(
    iterator: Callable[[], Iterable[Batch]] | Iterable[Batch],
    size: int = 2,
    devices: Devices = None,
    axis_name: str = PMAP_AXIS,
    *,
    sharding: object = None,
    timeout: float | None = None,
    copy: bool = True,
    batch_axis: int | None = None,
    on_host: Keys = (),
) -> Stream[Batch]:
    """Reads batches and applies `to_device`, on a background thread.

    Examples:
        >>> batches = prefetch.prefetch_to_device([np.arange(3)], sharding=jax.devices()[0])
        >>> next(batches)
        Array([0, 1, 2], dtype=int32)

    Args:
        iterator: An iterable of batches, or a function that returns one. It may overwrite a
            batch's arrays as soon as it is asked for the next. If you keep an iterator and wrap
            it again, the new stream starts with the batches that this one had read ahead.
        size: The most batches to place ahead. 0 places each on demand, with no thread.
        devices: As in `to_device`.
        axis_name: The name of the mesh axis in pmap's layout. pmap takes any.
        sharding: As in `to_device`.
        timeout: Seconds to wait for a batch before raising `TimeoutError`.
        copy: As in `Pipeline.prefetch_to_device`.
        batch_axis: As in `Pipeline.prefetch_to_device`.
        on_host: As in `to_device`.
    """
    placement_by_axis = partial(Placement, devices, sharding, axis_name, on_host=on_host)
    return placed(Pipeline(iterator), placement_by_axis, batch_axis, size, timeout, copy).iterate()


def double_buffer(ds: Iterable[Batch]) -> Stream[Batch]:
    """Keeps one batch on the devices ahead of the one in use, in pmap's layout.

    Examples:
        >>> batches = prefetch.double_buffer([np.zeros((jax.local_device_count(), 2))])
        >>> isinstance(next(batches), jax.Array)
        True
    """
    return prefetch_to_device(ds, 1)


def double_buffer_on_gpu(ds: Iterable[Batch]) -> Any:
    """`double_buffer(ds)` on a GPU, and `ds` itself elsewhere."""
    return double_buffer(ds) if jax.default_backend() == "gpu" else ds
