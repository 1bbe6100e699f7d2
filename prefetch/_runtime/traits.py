"""What the rest of a pipeline may assume about a stage. Every default is the safe answer."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Literal, NamedTuple

from prefetch._devices.hosts import Share
from prefetch._state.cursor import Cursor, start_of
from prefetch._state.default_seeds import Seed

ENDLESS = math.inf

ItemsLeft = Callable[[Cursor], float | None]
Lists = Literal["rows", "fields", "either"]


def unknown_length(cursor: Cursor) -> None:
    return None


class Setting(NamedTuple):
    """Something that a state remembers about a stage, and that may differ on resume.

    Attributes:
        name: What the log and errors call it.
        value: Gives it as numbers, None and tuples, as a stream is made.
        show: Puts a value into words. Two values with the same words are no change.
        check_change: Raises if a change cannot be made. It gets the saved value, the change in
            words, the stream's context and the stage's place.
        is_host: Whether it says which host this is. At the start of an epoch, any host's will do.
        is_epoch: Whether it names an epoch. If so, the saved value wins, and None is the stream's.
    """

    name: str
    value: Callable[[], Any]
    show: Callable[[Any], str] = str
    check_change: Callable[[Any, str, Any, Any], None] | None = None
    is_host: bool = False
    is_epoch: bool = False


def size_setting(name: str, size: int | None) -> Setting:
    return Setting(name, lambda: size)


@dataclasses.dataclass(frozen=True)
class Order:
    """How a stage bears on a saved position.

    Attributes:
        description: What a saved state must agree on, or "" if the stage only passes cursors on.
        unresumable: Why no position in it can be restored, or "" if any can.
        setting: What may change on resume.
        replays: Whether a resume reads its input again from an earlier position.
        numbered: Whether it counts among the random stages, which key their RNGs on their number.
        varies_by_epoch: Whether its order may differ from one epoch to the next.
        per_item: Whether it treats each item alone, and gives one result for it.
        skips: Whether it may leave out an item that fails.
        splits_by_count: Whether it deals its input out among the hosts by counting the items.
        drifts: Whether hosts at the same step may have read different numbers of its inputs.
        seed: For a loader, its seed.
        is_permutable: Whether it is a source that can be read in any order.
        count: For `take` and `repeat`, how many items or epochs. It may change on resume.
        is_one_shot: Whether it is an iterator, which can be read only once.
        splits_a_shuffle: Whether it splits a random order among hosts, which must share an epoch.
        input_names: Set if a state matches its inputs by name, rather than by their places.
    """

    description: Callable[[], str] | str = ""
    unresumable: str = "one of its stages has not said how it resumes"
    setting: Setting | None = None
    replays: bool = False
    numbered: bool = False
    varies_by_epoch: bool = False
    per_item: bool = False
    skips: bool = False
    splits_by_count: bool = False
    drifts: bool = False
    seed: Seed | None = None
    is_permutable: bool = False
    count: float | None = None
    is_one_shot: bool = False
    splits_a_shuffle: bool = False
    input_names: tuple[str, ...] = ()

    def describe(self) -> str:
        return self.description() if callable(self.description) else self.description


def resumable(description: Callable[[], str] | str, **traits: Any) -> Order:
    """For a stage that can go on from any cursor that it has given."""
    return Order(description, unresumable="", **traits)


# For a stage that gives at most one item for each, with that item's cursor.
PASSES_CURSORS_ON = resumable("")


class Execution(NamedTuple):
    """Where and how a stage runs.

    Attributes:
        buffer: How many items it reads ahead, on a thread of its own.
        workers: How many threads share its work.
        workers_option: The argument that sets `workers`, if there is one.
        processes: Whether its workers are processes.
        only_threads: Whether it has no option to use processes.
        auto: Whether it finds the number of its workers as it runs.
        collective: Whether it talks to other hosts, which only the caller's thread may do.
        transfers: Whether its work is to place batches on the devices.
        hands_on_memory: Whether its input may write into the memory that it is offered. Then no
            code of the user's may see an item in this stage.
        holds: Whether it may keep an item while it asks for the next, so that it must own it.
        copies: Whether its items share no memory with those of its input.
        one_for_one: Whether it gives one item for each, and neither changes nor shows it.
        hosts: "own" if it gives each host its own items, and "all" if it reads the same indices
            on every host, because it was not told of hosts.
    """

    buffer: int = 0
    workers: int = 0
    workers_option: str = ""
    processes: bool = False
    only_threads: bool = False
    auto: bool = False
    collective: bool = False
    transfers: bool = False
    hands_on_memory: bool = False
    holds: bool = True
    copies: bool = False
    one_for_one: bool = False
    hosts: Literal["", "own", "all"] = ""


ONE_AT_A_TIME = Execution(holds=False)
HANDS_ON_MEMORY = Execution(hands_on_memory=True, holds=False)


class Output(NamedTuple):
    """What a stage's items are like.

    Attributes:
        items_left: Gives the number of items after a cursor, `ENDLESS`, or None if it is unknown.
            A stage that adds an entry to the cursor must not reuse its input's function.
        fresh: Whether its arrays are new ones that no code of the user's has seen.
        promised: Whether the user has promised, with `copy=False`, never to change an item.
        indexed: Whether it can leave out its first items, or other hosts', without making them.
        masks: The `mask_key` of each stage, up to this one, that adds a mask.
        mapped: Whether user code has seen the items since they got a mask or, with no mask, since
            they were collated.
        lists: What a list in a batch holds. torch's default collator makes lists of fields.
        batch_axis: The axis along which a batch's examples lie.
        share: Set if the items are only this host's share of the data.
        split_by_host: Whether `for_host` has given each host items of its own.
        repeats: The count of the last `repeat`, or 1 after a `take` has limited that, or 0.
    """

    items_left: ItemsLeft = unknown_length
    fresh: bool = False
    promised: bool = False
    indexed: bool = False
    masks: tuple[Hashable, ...] = ()
    mapped: bool = True
    lists: Lists = "rows"
    batch_axis: int = 0
    share: Share | None = None
    split_by_host: bool = False
    repeats: float = 0

    def length(self) -> float | None:
        return self.items_left(start_of(0))

    @property
    def host_key(self) -> tuple[int, ...]:
        """What to add to the key of an RNG, where the item at one position differs by host."""
        return (self.share.hosts.index,) if self.share and self.split_by_host else ()

    def remade(self) -> "Output":
        """What still holds after a stage about which nothing is known."""
        share = self.share and Share(self.share.hosts, exact=False)
        lists: Lists = "rows" if self.lists == "rows" else "either"
        return self.regrouped()._replace(share=share, mapped=True, lists=lists)

    def masked(self, mask_key: Hashable) -> "Output":
        """After a stage that adds a mask."""
        mapped = self.mapped and bool(self.masks)
        return self._replace(masks=(*self.masks, mask_key), mapped=mapped)

    def regrouped(self) -> "Output":
        """What still holds after a stage that only drops, reorders or gathers items."""
        return self._replace(items_left=unknown_length, fresh=False, indexed=False)


def combined(
    combine: Callable[[list[float]], float], counts: Iterable[float | None]
) -> float | None:
    """None if any of `counts` is unknown."""
    given = list(counts)
    known = [count for count in given if count is not None]
    return combine(known) if len(known) == len(given) else None


def joined(outputs: list[Output], items_left: ItemsLeft) -> Output:
    """What holds for items that come from several inputs."""
    shares = [output.share for output in outputs if output.share]
    axes = {output.batch_axis for output in outputs}
    lists = {output.lists for output in outputs}
    share = shares[0] if shares else None
    if share and shares != [share] * len(outputs):
        share = Share(share.hosts, exact=False)
    return Output(
        items_left,
        promised=all(output.promised for output in outputs),
        masks=tuple({key for output in outputs for key in output.masks}),
        mapped=any(output.mapped for output in outputs),
        lists=lists.pop() if len(lists) == 1 else "either",
        batch_axis=axes.pop() if len(axes) == 1 else 0,
        share=share,
        split_by_host=any(output.split_by_host for output in outputs),
    )
