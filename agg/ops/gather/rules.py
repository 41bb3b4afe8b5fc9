"""What the all-gather alone takes."""

from agg.config.problem import Operator

GATHER = Operator(name="gather", title="the all-gather alone", collective="gather", travels="n", spans_nodes=True)
