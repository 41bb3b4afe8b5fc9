"""What the tuning cache holds for a sweep."""

import os

from agg.benchmark.plan.job import Job
from agg.benchmark.plan.resolve import Tuned
from agg.benchmark.report.console import print_warning
from agg.config.device import DeviceSpec
from agg.config.tuning_cache import cache_folder, look_up


def tuned_for(job: Job, device: DeviceSpec) -> Tuned:
    if not job.tuned or not os.path.isdir(cache_folder()):
        return {}
    shapes = dict.fromkeys(row.shape for row in job.rows)
    return {str(shape): found for shape in shapes if (found := look_up(job.problem(shape, device), print_warning))}
