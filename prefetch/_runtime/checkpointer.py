"""Saves the position of a stream, and checks a saved one against the pipeline that resumes it."""

import itertools
import re
from typing import Any

import jax
from absl import logging

from prefetch._runtime.scope import StreamContext
from prefetch._runtime.stage import StreamLayout
from prefetch._state import document
from prefetch._state.cursor import Position, epoch_of, is_start, start_of
from prefetch._state.default_seeds import Seed
from prefetch._state.document import Fields
from prefetch._state.history import Span

_OF_ANOTHER_HOST = "Save every host's position with gather_state, and resume with the same on_end"
_OF_ANOTHER_PIPELINE = "Build the pipeline as it was, or start afresh with iterate(epoch=n)"


class Checkpointer:
    """Saves and loads the states of one stream. It does not keep the stages alive."""

    def __init__(self, layout: StreamLayout, context: StreamContext) -> None:
        self._context = context
        labels = (node.label for stage, node in layout.nodes if stage.order.setting)
        self._with_settings = list(map(context.history, labels))
        self._descriptions: list[str] = []

    def begin(self, layout: StreamLayout, epoch: int) -> None:
        """Records the stages' descriptions and seeds for later states. Call it after `load`."""
        for stage, node in layout.nodes:
            order = stage.order
            if text := order.describe():
                within = layout.named_inputs[node.label]
                self._descriptions.append(f"{within}\t{text}" if within else text)
            if order.seed is not None:
                self._context.seeds[order.seed] = order.seed.value
            if order.setting and order.setting.is_epoch:
                history = self._context.history(node.label)
                history.setting = epoch if history.setting is None else history.setting

    def save(self, position: Position) -> dict[str, Any]:
        self._context.check_resumable()
        ended = position.ended
        cursor = start_of(position.next_epoch) if ended else position.cursor
        fields = {
            "recipe": self._descriptions,
            "settings": [(history.name, history.setting) for history in self._with_settings],
            "epoch": epoch_of(cursor),
            "position": document.encode(cursor[1:]),
            "history": document.encode_histories(cursor),
            "shifts": [] if ended else sorted(self._context.shifts.items()),
            "named": position.named,
            "rules": document.VERSION if ended else self._context.rules,
        }
        return document.seal(fields)

    def load(self, state: object, layout: StreamLayout) -> Position:
        """Returns the position in `state`, and restores the seeds, settings and histories."""
        self._context.check_resumable()
        fields = _for_this_host(document.unseal_each(state), layout)
        seeds = _compare_stages(fields["recipe"], layout)
        cursor = (fields["epoch"], *document.decode(fields["position"], self._context.history))
        document.recall_histories(fields["history"], cursor, self._context.history)
        self._context.is_resumed = True
        self._context.rules = fields["rules"]
        self._context.shifts = dict(fields["shifts"])
        self._change_settings(layout, dict(fields["settings"]), begun=not is_start(cursor))
        for seed, value in seeds.items():
            seed.restore(value)
        return Position(cursor, fields["named"])

    def _change_settings(self, layout: StreamLayout, settings: dict[str, Any], begun: bool) -> None:
        """Applies each saved setting up to the saved position, and the new one after it."""
        for stage, node in layout.nodes:
            setting = stage.order.setting
            if setting is None or node.label not in settings:
                continue
            saved = settings[node.label]
            history = self._context.history(node.label)
            if setting.is_epoch:
                history.setting = saved
            if history.reached is not None:
                history.earlier.append(Span(history.reached.step, saved))
            before, now = setting.show(saved), setting.show(setting.value())
            if setting.is_epoch or before == now:
                continue
            change = f"{node.meter.name} changes {setting.name} from {before} to {now}"
            if setting.check_change and (begun or not setting.is_host):
                setting.check_change(saved, change, self._context, node.place)
            is_replayed = begun and node.place.replayed
            if is_replayed and self._context.rules == 1 and history.reached is None:
                raise ValueError(
                    f"The state is from another pipeline: {change}, but a later stage must read "
                    "again the items that it held. Resume unchanged, take an item, and save again."
                )
            logging.info("prefetch: on resume, %s.", change)


def _for_this_host(states: list[Fields], layout: StreamLayout) -> Fields:
    """Picks this host's state from a gathered one. If the hosts have changed, merges all."""
    if len(states) == 1:
        return states[0]
    if len(states) == jax.process_count():
        own = states[jax.process_index()]
        saved = dict(own["settings"])
        settings = ((node.label, stage.order.setting) for stage, node in layout.nodes)
        if all(saved.get(label) == x.value() for label, x in settings if x and x.is_host):
            return own
    return document.joined(states)


def _compare_stages(saved: dict[str, list[str]], layout: StreamLayout) -> dict[Seed, int]:
    """Returns the state's seed for each loader that was given none.

    Named inputs may come and go, so only those that both sides have are compared.
    """
    own: dict[str, list[tuple[str, Seed | None]]] = {}
    for stage, node in layout.nodes:
        if text := stage.order.describe():
            own.setdefault(layout.named_inputs[node.label], []).append((text, stage.order.seed))
    seeds: dict[Seed, int] = {}
    for within, stages in own.items():
        pairs = itertools.zip_longest(saved[within], stages) if within in saved else ()
        for saved_text, stage_now in pairs:
            text, seed = stage_now or ("", None)
            found = re.fullmatch(r"load\(seed=(-?\d+)\)", saved_text or "")
            if found and seed and seed.is_default:
                text = f"load(seed={seeds.setdefault(seed, int(found[1]))})"
            if saved_text != text:
                before, now = (f"{within} {x or 'nothing'}".strip() for x in (saved_text, text))
                remedy = _OF_ANOTHER_HOST if text.startswith("sync_hosts") else _OF_ANOTHER_PIPELINE
                raise ValueError(
                    f"The state is from another pipeline: it has {before} where this pipeline has "
                    f"{now}. {remedy}."
                )
    return seeds
