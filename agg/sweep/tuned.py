"""What the tuning cache holds for a sweep."""

import os

from agg.plan.device import DeviceSpec
from agg.plan.job import Job
from agg.plan.resolve import Tuned
from agg.records.tuning_cache import cache_folder, look_up
from agg.report.console import print_warning


def tuned_for(job: Job, device: DeviceSpec) -> Tuned:
    if not job.tuned or not os.path.isdir(cache_folder()):
        return {}
    shapes = dict.fromkeys(row.shape for row in job.rows)
    return {str(shape): found for shape in shapes if (found := look_up(job.problem(shape, device), print_warning))}
