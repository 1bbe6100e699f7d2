"""Helpers that several test files share."""

from prefetch import Pipeline
from prefetch._report import report
from prefetch._runtime.epochs import stage_of
from prefetch._runtime.scope import Place, StreamContext
from prefetch._runtime.stage import StreamLayout


def decode(x):
    return x


def augment(x):
    return x


SOURCE = Pipeline([])


def judge(pipeline, own, *, step=0.0, waited=1.0, cpu=0.0, items=None):
    """The report after 1000 items, where `own` gives stages' own milliseconds for one."""

    def fill_in(meter):
        below = sum(fill_in(each) for each in meter.inputs)
        meter.items = meter.takes = (items or {}).get(meter.name, 1000)
        seconds = own.get(meter.name, 0) * meter.items / 1000
        meter.work = seconds if meter.workers else 0
        meter.cpu = meter.work * cpu
        meter.seconds = 0 if meter.buffer else below + seconds
        return meter.seconds

    (meter,) = StreamLayout(stage_of(pipeline), StreamContext(), Place()).root.meter.inputs
    fill_in(meter)
    counts = {each: each.counts() for each in meter.walk()}
    return report.build(meter, report.Period({}, {}, counts, waited, waited + step))
