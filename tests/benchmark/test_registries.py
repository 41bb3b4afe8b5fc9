"""Planning needs no torch, so it knows by name what the workers know by class. The two must agree."""

import pytest

from agg.benchmark.measure.trial import preparer
from agg.benchmark.operators.registry import TRIALS
from agg.benchmark.placements.registry import OPENERS
from agg.benchmark.plan.job import impls_of
from agg.benchmark.plan.placement import PLACEMENTS
from agg.benchmark.report.plots.marks import _STYLES
from agg.ops.registry import OPERATORS, WEIGHT_GRADIENTS


def test_every_placement_has_a_fabric():
    assert set(OPENERS) == set(PLACEMENTS)


def test_every_operator_has_a_trial():
    assert {name: trial.operator for name, trial in TRIALS.items()} == OPERATORS | WEIGHT_GRADIENTS


@pytest.mark.parametrize("op", TRIALS)
def test_a_trial_prepares_just_the_implementations_that_are_planned(op):
    prepared = {name for name in dir(TRIALS[op]) if name.startswith("prepare_")}
    assert prepared == set(map(preparer, impls_of(TRIALS[op].operator)))


def test_every_implementation_has_a_style_in_the_plots():
    assert set(_STYLES) == {impl for operator in OPERATORS.values() for impl in impls_of(operator)}
