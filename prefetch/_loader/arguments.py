"""The arguments of `DataLoader`."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from prefetch import _checks
from prefetch._devices.hosts import Hosts
from prefetch._loader.fetching import Transform
from prefetch._workers.options import WorkerCount


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Those of `DataLoader`, as they were given."""

    dataset: Any
    batch_size: int | None
    shuffle: bool | None
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Iterable[Any]] | None
    num_workers: WorkerCount
    collate_fn: Callable[[Any], Any] | None
    drop_last: bool
    timeout: float
    worker_init_fn: Callable[..., object] | None
    seed: int
    pad_last: bool
    mask_key: Hashable
    transform: Transform | None
    hosts: Hosts | None
    max_errors: int
    prefetch_factor: int | None
    worker_init_args: Sequence[Sequence[Any]] | None
    worker_init_kwargs: Sequence[Mapping[str, Any]] | None
    worker_recv_fn: Callable[[Any], object] | None
    weights: object
    num_samples: int | None
    processes: bool
    persistent_workers: bool
    multiprocessing_context: object
    generator: Any
    pin_memory: bool
    pin_memory_device: str
    in_order: bool
    relay_epoch: bool | None = None


def seed_of(given: Arguments) -> int:
    seed = _checks.seed(given.seed)
    if given.generator is None:
        return seed
    if not callable(getattr(given.generator, "initial_seed", None)):
        raise TypeError(
            f"generator must be a torch.Generator, not {type(given.generator).__name__}. "
            "Without torch, pass seed=n."
        )
    if seed:
        raise ValueError("seed and generator each set the seed. Pass only one.")
    return int(given.generator.initial_seed())
