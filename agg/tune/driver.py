"""One rank's part in a tuning."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from agg.errors import AggError
from agg.fabric.base import Fabric
from agg.fabric.control import Control, RefusedTogether
from agg.measure.environment import describe
from agg.measure.stopwatch import make_stopwatch
from agg.plan.problem import Winner
from agg.plan.resolve import PlannedRow
from agg.records.tuning import Search, Tuning
from agg.records.tuning_cache import look_up, store_winner
from agg.report.console import print_note, print_warning
from agg.report.progress import SearchProgress
from agg.report.searches import Outcome
from agg.sweep.driver import explain, plan_together
from agg.tune.faults import Fault
from agg.tune.journal import Journal, new_search, new_tuning
from agg.tune.order import TuneOrder
from agg.tune.search import Searcher, Setting, Shares
from agg.tune.track import Track

# Every compilation has a deadline of its own, and there may be thousands.
_COMPILING_GRACE_S = 86_400


class _Broken(RefusedTogether):
    status = AggError.status


def run_tuning(order: TuneOrder, fabric: Fabric) -> Tuning:
    """Collective. Rank 0 alone compiles ahead, writes and reports."""
    job, leads = order.job, fabric.control.rank == 0
    rows = {row.id: row for row in plan_together(job, fabric)}
    journal = Journal(_begin(order, fabric, list(rows.values())), order.output.path if leads else None)
    stopwatch = make_stopwatch(fabric)
    shares = Shares(order.budget_s, journal.tuning.searches)

    def cache(search: Search) -> None:
        if leads and (won := Outcome(search, journal.tuning.variants_of(search)).winner):
            store_winner(
                job.problem(search.shape, fabric.spec), Winner(won.options, list(won.given)), print_warning
            )

    # A resumed file's finished searches may not have reached this cache.
    for search in journal.tuning.searches:
        if search.status == "finished":
            cache(search)
    with SearchProgress(shown=leads) as progress:
        setting = Setting(
            order.space, journal, progress, partial(_agree, fabric.control), fabric.device.type == "cuda"
        )
        for search in shares.open:
            fabric.control.begin_shape(str(search.shape))
            problem = job.problem(search.shape, fabric.spec)
            holder = _agree(fabric.control, partial(look_up, problem, print_warning), "read the tuning cache")
            searcher = Searcher(search, problem, setting, shares.of(search), holder and Winner(*holder))
            try:
                track = Track(job, rows[search.id], fabric, stopwatch)
                search = searcher.run(track)
            except Fault as fault:
                raise _ask_for_restart(order, leads, fault) from None
            except (AggError, torch.AcceleratorError, torch.OutOfMemoryError, MemoryError) as error:
                kind = type(error) if isinstance(error, RefusedTogether) else AggError
                raise kind(f"Shape {search.shape}: {explain(error, fabric.control)}") from None
            cache(search)
            track.close()
    stopwatch.close()
    return journal.tuning


def _begin(order: TuneOrder, fabric: Fabric, rows: list[PlannedRow]) -> Tuning:
    searches = [new_search(row.id, row.label, order.job.problem(row.shape, fabric.spec)) for row in rows]
    fresh = new_tuning(searches, order.space, describe(fabric) | order.invocation)

    def begin() -> dict[str, Any]:
        tuning = order.output.begin(fresh)
        if tuning.variants:
            print_note(f"Resuming after {len(tuning.variants)} variants.")
        return tuning.model_dump(mode="json")

    return Tuning.model_validate(_agree(fabric.control, begin, "check the output"))


def _agree(control: Control, decide: Callable[[], Any], what: str) -> Any:
    answer = None
    with control.together(what, _COMPILING_GRACE_S if what == "compile" else 0):
        if control.rank == 0:
            answer = decide()
    return control.from_rank_zero(lambda: answer, what)


def _ask_for_restart(order: TuneOrder, leads: bool, fault: Fault) -> _Broken:
    if leads and order.restart_flag:
        order.restart_flag.touch()
    return _Broken(f"These workers cannot use the GPU any more. {fault.reason}")
