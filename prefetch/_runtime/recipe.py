"""Saves the position of a stream, and checks a saved one against the pipeline that resumes it."""

import itertools
from collections.abc import Sequence
from typing import Any

from absl import logging

from prefetch._runtime.scope import Place, Run
from prefetch._runtime.stage import RunLayout
from prefetch._state import document, format_1
from prefetch._state.cursor import Position, epoch_of, is_start, start_of
from prefetch._state.history import Span

# Between the name of an input and the description of a stage in it.
_SEPARATOR = "\t"


class Recipe:
    """What a state is valid for: the stages that set the order. It does not keep them alive."""

    def __init__(self, layout: RunLayout, run: Run) -> None:
        orders = [(node.label, stage.order) for stage, node in layout.nodes]
        self._run = run
        self._descriptions = [
            f"{layout.named_inputs[label]}{_SEPARATOR}{text}".removeprefix(_SEPARATOR)
            for label, order in orders
            if (text := order.describe())
        ]
        self._with_settings = [run.history(label) for label, order in orders if order.setting]
        self._naming_epochs = [
            run.history(label)
            for label, order in orders
            if order.setting and order.setting.is_epoch
        ]
        self._obstacle = next((order.unresumable for _, order in orders if order.unresumable), "")

    def begin(self, epoch: int) -> None:
        for history in self._naming_epochs:
            if history.setting is None:
                history.setting = epoch

    def save(self, position: Position) -> dict[str, Any]:
        _refuse(self._obstacle or self._run.obstacle)
        ended = position.ended
        cursor = start_of(position.next_epoch) if ended else position.cursor
        fields = {
            "recipe": self._descriptions,
            "settings": [(history.name, history.setting) for history in self._with_settings],
            "epoch": epoch_of(cursor),
            "position": document.encode(cursor[1:]),
            "history": document.encode_histories(cursor),
            "shifts": [] if ended else sorted(self._run.shifts.items()),
            "named": position.named,
            "rules": document.VERSION if ended else self._run.rules,
        }
        return document.seal(fields)

    def load(self, state: object, layout: RunLayout) -> Position:
        """The position in `state`. The rest of what it holds goes into the run."""
        _refuse(self._obstacle)
        version, fields = document.unseal(state)
        if version == 1:
            fields = format_1.migrate(fields)
        saved_stages = _in_inputs_of(self._descriptions, fields["recipe"])
        own_stages = _in_inputs_of(fields["recipe"], self._descriptions)
        for saved, own in itertools.zip_longest(saved_stages, own_stages):
            if saved != own:
                raise ValueError(
                    f"The state is from another pipeline: it has {saved or 'nothing'} where this "
                    f"pipeline has {own or 'nothing'}. Build the pipeline as it was, or start "
                    "afresh with iterate(epoch=n)."
                )
        cursor = (fields["epoch"], *document.decode(fields["position"], self._run.history))
        document.recall_histories(fields["history"], cursor, self._run.history)
        self._run.is_resumed = True
        self._run.rules = fields["rules"]
        self._run.shifts = dict(fields["shifts"])
        settings = dict(fields["settings"])
        for change in self._change_settings(layout, settings, begun=not is_start(cursor)):
            logging.info("prefetch: on resume, %s.", change)
        return Position(cursor, fields["named"])

    def _change_settings(
        self, layout: RunLayout, settings: dict[str, Any], begun: bool
    ) -> list[str]:
        """Lets each saved setting hold for as far as the saved run had got."""
        changes = []
        for stage, node in layout.nodes:
            setting = stage.order.setting
            if setting is None or node.label not in settings:
                continue
            saved = settings[node.label]
            history = self._run.history(node.label)
            if setting.is_epoch:
                history.setting = saved
            if history.reached is not None:
                history.earlier.append(Span(history.reached.step, saved))
            change = setting.change_from(saved)
            if not change:
                continue
            change = f"{node.meter.name} changes {change}"
            if begun and setting.is_host:
                _check_other_host(self._run, node.place, change)
            if begun and node.place.replayed and self._run.rules == 1 and history.reached is None:
                raise ValueError(
                    f"The state is from another pipeline: {change}, but a later stage must read "
                    "again the items that it held. Resume unchanged, take an item, and save again."
                )
            changes.append(change)
        return changes


def _in_inputs_of(other: Sequence[str], descriptions: Sequence[str]) -> list[str]:
    """`descriptions`, less those of the named inputs that the `other` recipe lacks."""
    inputs = {""} | {text.rpartition(_SEPARATOR)[0] for text in other}
    kept = [text for text in descriptions if text.rpartition(_SEPARATOR)[0] in inputs]
    return [text.replace(_SEPARATOR, " ") for text in kept]


def _check_other_host(run: Run, place: Place, change: str) -> None:
    remedy = "Save all the hosts' positions with gather_state, and resume on as many hosts"
    if place.replayed:
        raise ValueError(
            f"The state is another host's: {change}, but a later stage holds that host's items. "
            f"{remedy}. To change their number, build each shard's stages in from_shards, or wait "
            "for the start of an epoch."
        )
    if place.drifts:
        run.resume_differs(
            f"{change}, and after a later filter, repeat or max_errors each host has a position "
            f"of its own. {remedy}, or use from_shards"
        )


def _refuse(obstacle: str) -> None:
    if obstacle:
        raise ValueError(f"This stream cannot be resumed: {obstacle}.")
