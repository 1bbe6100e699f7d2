"""Refuses arguments of `DataLoader` that do not go together."""

from collections.abc import Iterable

from prefetch._batch.batcher import Batcher
from prefetch._batch.collate import varying_fields
from prefetch._devices.hosts import Hosts
from prefetch._interop import pytorch
from prefetch._interop.indexable import check_indexable


def is_map_style(dataset: object, sampled: bool) -> bool:
    has_records = hasattr(dataset, "__getitem__") and (sampled or hasattr(dataset, "__len__"))
    if has_records and not pytorch.is_iterable_dataset(dataset):
        check_indexable(dataset)
        return True
    if not isinstance(dataset, Iterable) and not callable(dataset):
        raise TypeError(
            f"A dataset needs __len__ and __getitem__, or __iter__, which "
            f"{type(dataset).__name__} lacks."
        )
    return False


def check_order(orders: list[str], indexed: bool, size: int | None, batcher: Batcher) -> None:
    """`orders` names those of the arguments that set the order which were given."""
    if orders and not indexed:
        raise ValueError(
            f"{orders[0]} needs a dataset with __len__ and __getitem__. To shuffle an iterable "
            "one, use Pipeline(dataset).shuffle(buffer_size).batch(size)."
        )
    if len(orders) > 1:
        raise ValueError(f"{' and '.join(orders)} each set the order. Pass only one.")
    if "batch_sampler" in orders and size != 1:
        raise ValueError("batch_sampler sets the size of each batch. Leave batch_size out.")
    if (size is None or "batch_sampler" in orders) and (batcher.drop_last or batcher.pad_last):
        raise ValueError(
            "drop_last and pad_last need a batch_size, and no batch_sampler. "
            "To pad a batch_sampler's batches, add .pad_and_mask(size)."
        )


def check_hosts(
    hosts: Hosts,
    orders: list[str],
    indexed: bool,
    size: int | None,
    batcher: Batcher,
    max_errors: int,
) -> None:
    """JAX checks nothing across hosts, so whatever could differ between them is refused."""
    if not indexed:
        fault = (
            "an iterable dataset cannot be split into batches. Use Pipeline(dataset)"
            ".for_host(hosts), and end with sync_hosts()"
        )
    elif orders not in ([], ["shuffle"], ["weights"]):
        fault = f"a {orders[0]} could give each another order. Use shuffle=True or weights="
    elif size is None:
        fault = "batch_size=None has no batch to share. Leave hosts out, and add .for_host(hosts)"
    elif size % hosts.count:
        fault = f"batch_size={size} cannot be shared equally. Use a multiple of {hosts.count}"
    elif max_errors and not batcher.pad_last:
        fault = "max_errors would shorten one host's batch. Pass pad_last=True, to mask the row"
    elif fields := varying_fields(batcher.collate_fn):
        fault = f"the shape of {fields[0]!r} could differ. Give its Pad or Concat exactly one size"
    else:
        return
    raise ValueError(f"With {hosts.count} hosts, {fault}.")
