"""One rank's part in a tuning."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from agg.benchmark.measure.environment import describe
from agg.benchmark.measure.stopwatch import make_stopwatch
from agg.benchmark.plan.resolve import PlannedRow
from agg.benchmark.records.tuning import Search, Tuning
from agg.benchmark.report.console import print_note, print_warning
from agg.benchmark.report.progress import SearchProgress
from agg.benchmark.report.searches import Outcome
from agg.benchmark.sweep.driver import begin_shape, explain, plan_together
from agg.benchmark.tune.evaluator import Evaluator
from agg.benchmark.tune.faults import Fault
from agg.benchmark.tune.journal import Journal, new_search, new_tuning
from agg.benchmark.tune.order import TuneOrder
from agg.benchmark.tune.search import Searcher, Setting, Shares
from agg.comm.bootstrap import Bootstrap, RefusedTogether
from agg.comm.fabric import Fabric
from agg.config.names import operand_bytes
from agg.config.problem import Winner
from agg.config.tuning_cache import look_up, store_winner
from agg.errors import AggError
from agg.ops.ag_gemm.rules import AG_GEMM

# Every compilation has a deadline of its own, and there may be thousands.
_COMPILING_GRACE_S = 86_400


class _Broken(RefusedTogether):
    status = AggError.status


def run_tuning(order: TuneOrder, fabric: Fabric) -> Tuning:
    """Collective. Rank 0 alone compiles ahead, writes and reports."""
    job, leads = order.job.measured_as(fabric.link), fabric.bootstrap.rank == 0
    rows = {row.id: row for row in plan_together(job, fabric)}
    journal = Journal(_begin(order, fabric, list(rows.values())), order.output.path if leads else None)
    stopwatch = make_stopwatch(fabric)
    shares = Shares(order.budget_s, journal.tuning.searches)

    def cache(search: Search) -> None:
        if leads and (won := Outcome(search, journal.tuning.variants_of(search)).winner):
            store_winner(
                job.problem(search.shape, fabric.spec),
                Winner(won.options, list(won.given), search.is_faster_unfused),
                print_warning,
            )

    # A resumed file's finished searches may not have reached this cache.
    for search in journal.tuning.searches:
        if search.status == "finished":
            cache(search)
    with SearchProgress(shown=leads) as progress:
        on_gpu = fabric.device.type == "cuda"
        races_unfused = on_gpu and job.op == AG_GEMM.name and operand_bytes(job.dtype) > 1
        setting = Setting(order.space, journal, progress, partial(_agree, fabric.bootstrap), on_gpu, races_unfused)
        for search in shares.open:
            begin_shape(fabric.bootstrap, str(search.shape))
            problem = job.problem(search.shape, fabric.spec)
            holder = _agree(fabric.bootstrap, partial(look_up, problem, print_warning), "read the tuning cache")
            searcher = Searcher(search, problem, setting, shares.of(search), holder and Winner(*holder))
            try:
                evaluator = Evaluator(job, rows[search.id], fabric, stopwatch)
                search = searcher.run(evaluator)
            except Fault as fault:
                raise _ask_for_restart(order, leads, fault) from None
            except (AggError, torch.AcceleratorError, torch.OutOfMemoryError, MemoryError) as error:
                kind = type(error) if isinstance(error, RefusedTogether) else AggError
                raise kind(f"Shape {search.shape}: {explain(error, fabric.bootstrap)}") from None
            cache(search)
            evaluator.close()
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

    return Tuning.model_validate(_agree(fabric.bootstrap, begin, "check the output"))


def _agree(bootstrap: Bootstrap, decide: Callable[[], Any], what: str) -> Any:
    answer = None
    with bootstrap.together(what, _COMPILING_GRACE_S if what == "compile" else 0):
        if bootstrap.rank == 0:
            answer = decide()
    return bootstrap.from_rank_zero(lambda: answer, what)


def _ask_for_restart(order: TuneOrder, leads: bool, fault: Fault) -> _Broken:
    if leads and order.restart_flag:
        order.restart_flag.touch()
    return _Broken(f"These workers cannot use the GPU any more. {fault.reason}")
