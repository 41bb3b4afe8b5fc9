"""The search's decisions, on a track whose times are a known function of the options."""

import math
import random
import statistics
from unittest.mock import patch

import pytest
import torch

from agg.benchmark.measure.stopwatch import make_stopwatch
from agg.benchmark.plan.job import Method
from agg.benchmark.plan.resolve import plan_rows
from agg.benchmark.plan.settings import give
from agg.benchmark.records import store
from agg.benchmark.report.grid import as_text
from agg.benchmark.report.progress import SearchProgress
from agg.benchmark.report.searches import summarise_tuning
from agg.benchmark.tune.candidates import Candidates
from agg.benchmark.tune.evaluator import Evaluator, paired_with_base
from agg.benchmark.tune.faults import Fault
from agg.benchmark.tune.journal import Journal, TuningFile, new_search, new_tuning
from agg.benchmark.tune.search import Searcher, Setting
from agg.benchmark.tune.space import Space
from agg.config.device import NOMINAL_DEVICES
from agg.config.options import as_stored
from agg.config.problem import Winner
from tests.benchmark.plan.planning import job_for
from tests.one_rank import AnyRank

JOB = job_for(shapes=["8192x7168x8192"])
PROBLEM = JOB.problem(JOB.rows[0].shape, NOMINAL_DEVICES[100])  # which has only the portable back end
BASE = Candidates("", PROBLEM, Space(), []).base


class Model:
    def __init__(self, cost_ms, noise=0.0, stop_after=None, clock=None):
        self.cost_ms, self.noise, self.stop_after, self.clock = cost_ms, noise, stop_after, clock
        self.random, self.tried, self.finals = random.Random(1), [], []

    def _sample(self, options):
        return self.cost_ms(options) * math.exp(self.random.gauss(0, self.noise))

    def short_run(self, options, base):
        if len(self.tried) == self.stop_after:
            raise KeyboardInterrupt
        self.tried.append(options)
        if self.clock:
            self.clock.append(self.clock[-1] + 1)
        ms = statistics.median(self._sample(options) for _ in range(5))
        return ms, ms / self.cost_ms(base)

    def final(self, field, method):
        self.finals.append(field)
        samples = [[self._sample(options) for _ in range(method.iters or 200)] for options in field]
        return [paired_with_base(own, samples[0]) for own in samples]

    def unfused_final(self, winner, method):
        return paired_with_base([self.unfused_ms] * 200, [self.cost_ms(winner)] * 200)


def search(evaluator, space=None, path=None, budget_s=math.inf, holder=None, problem=PROBLEM):
    space = Space(space and dict(give(name, values, "space", "", True) for name, values in space.items()))
    tuning = new_tuning([new_search("one", None, problem)], space, {})
    journal = Journal(TuningFile(path).begin(tuning) if path else tuning, path)
    setting = Setting(
        space, journal, SearchProgress(shown=False), compiles=False, races_unfused=hasattr(evaluator, "unfused_ms")
    )
    return Searcher(journal.tuning.searches[0], problem, setting, budget_s, holder).run(
        evaluator
    ), journal.tuning.variants


def bowl(options):
    return 1 + abs(options.num_comm_sms - 20) / 100 + (options.group_m != 16) / 20 + (options.tile != BASE.tile)


def test_the_default_space_has_over_a_hundred_variants_and_leads_to_the_best():
    found, variants = search(Model(bowl))
    assert (found.status, found.winner["num_comm_sms"], found.winner["group_m"]) == ("finished", 20, 16)
    assert variants[0].options == as_stored(BASE)
    assert len({str(variant.options) for variant in variants}) == len(variants) > 100
    assert any("bytes of shared memory" in (variant.reason or "") for variant in variants)


@pytest.mark.parametrize(("unfused_ms", "is_taken"), [(0.9, True), (0.995, False), (1.02, False)])
def test_a_gather_and_cublas_must_beat_the_winner_and_not_only_the_base(unfused_ms, is_taken):
    model = Model(lambda options: 1 if options.group_m == 16 else 1.05)
    model.unfused_ms = unfused_ms
    found, variants = search(model, {"group_m": [16]})
    assert (found.unfused.ratio, found.is_faster_unfused) == (unfused_ms, is_taken)
    said = as_text(summarise_tuning(new_tuning([found], Space(), {}).model_copy(update={"variants": variants})))
    assert ("takes 0.900 of the winner's time" in said) == is_taken


@pytest.mark.slow
def test_the_real_unfused_call_is_checked_and_timed():
    job = job_for(shapes=["16x16x16"], placement="cpu", world=2)
    fabric = AnyRank(2)
    [row] = plan_rows(job, fabric.spec, None)
    stopwatch = make_stopwatch(fabric)
    evaluator = Evaluator(job, row, fabric, stopwatch)
    assert len(evaluator.unfused_final(row.options, Method(warmup=0, iters=2)).samples_ms) == 2
    with patch.object(torch, "mm"), pytest.raises(Fault, match="Wrong result"):
        evaluator.unfused_final(row.options, Method(warmup=0, iters=2))


@pytest.mark.parametrize("noise", [0, 0.01, 0.1])
def test_among_equals_the_base_stays_however_lucky_a_short_run_was(noise):
    assert search(Model(lambda options: 1, noise))[0].winner == as_stored(BASE)


@pytest.mark.parametrize(("ms", "noise", "wins"), [(0.995, 0, False), (0.97, 0.01, True), (0.99, 0.2, False)])
def test_a_winner_beats_the_base_by_more_than_the_noise(ms, noise, wins):
    found, _ = search(Model(lambda options: ms if options.group_m == 2 else 1, noise), {"group_m": [2]})
    assert (found.winner["group_m"] == 2) == wins


def test_only_the_best_few_meet_the_base_in_the_final():
    evaluator = Model(lambda options: 0.5 + options.group_m / 16)
    search(evaluator, {"group_m": list(range(1, 13))})
    assert [[options.group_m for options in final] for final in evaluator.finals] == [[8, 1, 2, 3, 4, 5, 6]]


def test_a_space_of_stages_alone_keeps_the_bases_tile():
    _, variants = search(Model(bowl), {"num_stages": [3, 4, 5]})
    assert {variant.options["num_stages"]: variant.status for variant in variants} == {
        3: "ok",
        4: "ok",
        5: "rejected",
    }


def test_a_finalist_that_fails_in_the_final_is_found_and_another_wins():
    class Flaky(Model):
        def final(self, field, method):
            if any(options.group_m == 1 for options in field):
                raise Fault("Wrong result.")
            return super().final(field, method)

    found, variants = search(Flaky(lambda options: 0.5 + options.group_m / 16), {"group_m": [1, 2, 3]})
    assert found.winner["group_m"] == 2
    assert [variant.options["group_m"] for variant in variants if variant.status == "failed"] == [1]


def test_after_a_crash_in_the_final_new_workers_find_the_finalist_that_caused_it(tmp_path):
    class Crashing(Model):
        def final(self, field, method):
            if any(options.group_m == 2 for options in field):
                raise Fault("Rank 0 crashed.", fatal=True)
            return super().final(field, method)

    arguments = Crashing(lambda options: 0.5 + options.group_m / 16), {"group_m": [2, 3, 4]}, tmp_path / "t.json"
    for _ in range(2):
        with pytest.raises(Fault):
            search(*arguments)
    assert search(*arguments)[0].winner["group_m"] == 3


@pytest.mark.parametrize("budget_s", [1e-3, math.inf])
def test_an_earlier_winner_keeps_its_place_against_a_narrow_or_short_search(budget_s):
    holder = Winner({"num_comm_sms": 20}, ["num_comm_sms"])
    found, _ = search(Model(bowl), {"group_m": [2]}, budget_s=budget_s, holder=holder)
    assert found.winner["num_comm_sms"] == 20


def test_a_search_whose_base_fails_has_no_winner():
    def broken(options):
        raise Fault("Wrong result.")

    found, variants = search(Model(broken))
    assert (found.status, found.winner, len(variants)) == ("failed", None, 1)


@pytest.mark.slow
def test_an_interrupted_search_resumes_where_it_stopped_and_ends_as_a_whole_one_does(tmp_path):
    whole, first, rest = Model(bowl), Model(bowl, stop_after=40), Model(bowl)
    expected, _ = search(whole)
    with pytest.raises(KeyboardInterrupt):
        search(first, path=tmp_path / "t.json")
    assert len(store.as_tuning(store.read_document(tmp_path / "t.json"), tmp_path).variants) == 40
    assert search(rest, path=tmp_path / "t.json")[0].winner == expected.winner
    assert first.tried + rest.tried == whole.tried


def test_a_budget_leaves_time_for_the_final_and_counts_what_it_left_out(monkeypatch):
    clock = [0]
    monkeypatch.setattr("agg.benchmark.tune.search.time.monotonic", lambda: clock[-1])
    evaluator = Model(lambda options: 0.5 + options.group_m / 16, clock=clock)
    found, _ = search(evaluator, {"group_m": list(range(9, 0, -1)) + list(range(10, 31))}, budget_s=10)
    assert (found.status, len(evaluator.tried), found.untried, found.winner["group_m"]) == (
        "out of budget",
        7,
        23,
        3,
    )
