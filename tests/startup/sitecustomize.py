"""On the PYTHONPATH of the processes that tests start, so that they end sooner."""

import gc
import os

# Importing torch makes many objects that live for good, and the collector would walk them over and over.
gc.set_threshold(200_000)

if sm_count := os.environ.get("TESTS_INTERPRETED_SMS"):
    from dataclasses import replace

    from agg.comm import topology

    topology.NOMINAL_H100 = replace(topology.NOMINAL_H100, sm_count=int(sm_count))
