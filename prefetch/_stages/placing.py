"""Stages that shape batches for the devices, and place them there."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial

from prefetch._batch import padding, sharding
from prefetch._batch.ownership import snapshot
from prefetch._devices import pinning
from prefetch._devices.hosts import UNSPLIT, Share
from prefetch._devices.placement import Placement, Placer
from prefetch._devices.staging import StagingMemory
from prefetch._devices.transfer import Owner
from prefetch._memory import pieces
from prefetch._memory.memory import Cuts, Memory
from prefetch._memory.pieces import CutMemory
from prefetch._runtime.meter import Meter
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import HANDS_ON_MEMORY, PASSES_CURSORS_ON, Execution, Output
from prefetch._state.cursor import Cursor, Pairs
from prefetch._types import Batch, Path, Shape
from prefetch._workers.copy_threads import CopyThreads


def padded(
    upstream: Stage[Batch], sizes: Sequence[int], mask_key: Hashable, fill: padding.Fill
) -> Stage[Batch]:
    def pad(batch: Batch, memory: Memory) -> Batch:
        return padding.pad_into(batch, sizes, mask_key, fill, memory)

    output = upstream.output.masked(mask_key)
    return _reshape(upstream, "pad_and_mask", pad, output, lambda path, shape: None)


def sharded(upstream: Stage[Batch], count: int | None, axis: int) -> Stage[Batch]:
    devices = cache(partial(sharding.device_count, count))  # Not yet, since it starts a backend.

    def split(batch: Batch, memory: Memory) -> Batch:
        return sharding.shard_on(batch, devices(), axis, memory)

    def cuts_of(path: Path, shape: Shape) -> Cuts | None:
        return pieces.even_cuts(shape, devices(), axis)

    # The devices' axis comes first. If that is not cut from the rows, they move along by one.
    before = upstream.output.batch_axis
    output = upstream.output._replace(batch_axis=0 if axis == before else before + 1)
    return _reshape(upstream, "shard", split, output, cuts_of)


def place(upstream: Stage[Batch], placement: Placement, ahead: int, copy: bool) -> Stage[Batch]:
    owner = Owner.CALLER if copy else Owner.PROMISED
    if upstream.output.fresh:
        owner = Owner.LIBRARY
    # A loop often builds its pipeline anew for each epoch, but on the same source.
    sources = [stage for stage in upstream.walk() if not stage.inputs]
    promised = upstream.output.promised or not copy
    known_share = upstream.output.share

    def share_of(meter: Meter) -> Share | None:
        return UNSPLIT if meter.repeats_on_hosts() else known_share or meter.opened_share()

    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        memory = StagingMemory(
            CopyThreads(scope).run_parts,
            lambda: scope.cancelled,
            pinning.device_to_pin_for(placement.devices()),
            keepers=sources,
            count=scope.meter.count_sent if pinning.accelerator_in(placement.devices()) else None,
        )
        memory.by_dlpack = placement.by_dlpack
        scope.on_cancel(memory.close)  # Not later, or the next epoch might find no buffer.
        find_share = partial(share_of, scope.meter)
        placer = Placer(placement, memory, ahead, owner, find_share)
        put: Callable[[Batch], Batch] = placer
        if not ahead:  # The settings decide the dtypes, so they must hold on the caller's thread.
            put = partial(scope.context.threads.settings.call, put)
        batches = scope.open(cursor, memory=CutMemory(memory, placer.cuts_of))
        if scope.place.held and owner is Owner.CALLER:  # Host fields have not been copied.
            return ((snapshot([put(batch)]), after) for batch, after in batches)
        return ((put(batch), after) for batch, after in batches)

    return upstream.then(
        "to_device",
        run,
        order=PASSES_CURSORS_ON,
        execution=Execution(transfers=True, holds=False, copies=True, one_for_one=True),
        output=upstream.output._replace(fresh=False, share=None, promised=promised),
        check=placement.check,
    )


def _reshape(
    upstream: Stage[Batch],
    name: str,
    fn: Callable[[Batch, Memory], Batch],
    output: Output,
    cuts_of: Callable[[Path, Shape], Cuts | None],
) -> Stage[Batch]:
    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        memory = scope.memory
        offered = CutMemory(memory, cuts_of) if memory.feeds_device else memory
        return ((fn(batch, memory), after) for batch, after in scope.open(cursor, memory=offered))

    return upstream.then(
        name, run, order=PASSES_CURSORS_ON, execution=HANDS_ON_MEMORY, output=output
    )
