"""Filling the options that a caller from Python has left open."""

import warnings

from agg.plan.options import KernelOptions, LaunchOptions, given_for
from agg.plan.problem import Problem
from agg.plan.resolve_ag_gemm import choose_options
from agg.records.tuning_cache import look_up


def close_options(options: KernelOptions | LaunchOptions, problem: Problem) -> LaunchOptions:
    """Each rank reads the cache for itself: the protocol does not need the ranks' options to agree."""
    if isinstance(options, LaunchOptions):
        return options
    return choose_options(problem, given_for(options, problem.device.arch), look_up(problem, warnings.warn))[0]
