"""What a study's figures rest on: what was measured, what is a model, and what is not counted."""

from collections import Counter
from collections.abc import Iterator

from agg.benchmark.plan.models.transformer import EXPERT_LAYERS
from agg.benchmark.report.answer.options import TIED
from agg.benchmark.report.answer.studies import FORWARD, PAIRS, Study
from agg.benchmark.report.grid import Notes
from agg.benchmark.report.labels import count_rows, format_ratio, shorten, timed_impls
from agg.benchmark.report.nccl_estimate import describe_estimates
from agg.benchmark.report.ranking import UNFUSED
from agg.benchmark.report.table import cautions

_WHERE = {
    "solo": "on one GPU, which ran as one of the ranks",
    "shared": "with all ranks on one GPU",
    "cpu": "on the CPU, where agg's kernel is interpreted",
}
_MOST_FAILURES = 8


def in_brief(study: Study) -> str:
    """For the top of a report, beside the answer."""
    where = _WHERE.get(study.setup.placement, "on real GPUs and their link")
    modelled = "; the link and the peers are a model" if study.setup.placement == "solo" else ""
    others = ", with their norms: attention does not" if study.setup.epilogue else ": attention and norms do not"
    uncounted = f" Only linear layers count{others}." if study.model else ""
    halves = "".join(f" Only the {op} half of each block was swept." for op, _ in _lone_operators(study))
    return " ".join([f"Timed {where}{modelled}.{uncounted}{halves}", *_shortcomings(study)])


def _shortcomings(study: Study) -> Iterator[str]:
    """What a reader who stops at the answer must still know."""
    if any(row.guess for row in study.rows):
        yield "The model's layers are a guess: see the cautions."
    if failed := sum(row.status == "failed" for row in study.rows):
        yield f"{count_rows(failed)} failed."
    for impl, count in Counter(impl for row in study.rows for impl in row.faults or {}).items():
        yield f"{shorten(impl)} failed in {count_rows(count)}, and has no time there."
    if not any(row.timing(UNFUSED) for row in study.rows):
        yield "serial was not timed, so there is no saving to show."
    elif study.model and not all(total.speedup for name in study.passes for total in study.totals(name)):
        yield "Where a layer lacks its time there is no total."


def _lone_operators(study: Study) -> list[tuple[str, str]]:
    """Each with the `--op` of its whole pair."""
    forward_ops = {entry.row.op for entry in study.entries if study.model and entry.product.phase == FORWARD}
    return [(min(swept), ",".join(pair)) for pair in PAIRS if len(swept := forward_ops & set(pair)) == 1]


def basis(study: Study) -> list[Notes]:
    sections = {
        "Measured": _measured,
        "A model, not measured": _modelled,
        "Not counted": _uncounted,
        "Cautions": _cautions,
    }
    return [Notes(lines, heading) for heading, section in sections.items() if (lines := list(section(study)))]


def _cautions(study: Study) -> Iterator[str]:
    """A failure goes by its row's id, since a study has one shape in several worlds and products."""
    failures = [f"{row.id} failed: {row.error}" for row in study.rows if row.error]
    failures += [f"{row.id}: {fault}" for row in study.rows for fault in (row.faults or {}).values()]
    yield from failures[:_MOST_FAILURES]
    if len(failures) > _MOST_FAILURES:
        yield f"And {len(failures) - _MOST_FAILURES} more, which agg export lists."
    yield from cautions(study.rows)
    if unrun := sum(row.status == "planned" for row in study.rows):
        yield f"{count_rows(unrun)} did not get beyond the plan."


def _measured(study: Study) -> Iterator[str]:
    impls = ", ".join(map(shorten, timed_impls(row for row in study.rows if row.status == "ok")))
    yield f"The median time of each product alone, {_WHERE.get(study.setup.placement, 'on the GPUs')}: {impls}."
    yield "Unfused is serial: the collective and the GEMM, one after the other."
    yield (
        "The best choice is each product's fastest implementation, if it beats serial by more than both medians' "
        'uncertainty at 95%. If noise could explain its lead, the verdict is "no difference" and nothing is saved.'
    )
    if any(product.phase == "weight-gradient" for product in study.products):
        yield (
            "A gathering layer gathers its input again for its weight's gradient, as agg's functions do. A layer "
            "that keeps the gathered input, as agg's styles do, needs only that row's gemm."
        )
    if imbalances := sorted(row.imbalance for row in study.routed_rows if row.imbalance):
        span = " to ".join(dict.fromkeys(map(format_ratio, (imbalances[0], imbalances[-1]))))
        yield f"Each rank holds whole experts. With this routing the busiest has {span} times the mean of rows."
        yield "Unfused gets the routing's indices and counts for nothing, and fused works them out in its call."
    if len(study.rows) > len(study.entries):
        yield "Where a product has several rows, as with a list of options, the one with the fastest fused counts."
    if any(entry.options.endswith(TIED) for entry in study.entries):
        yield f"Options are marked {TIED} where noise could explain their lead over others."
    if padded := sorted({entry.tokens for entry in study.entries if entry.row.m > entry.tokens}):
        counts = ", ".join(map(str, padded))
        yield f"A token count that the world size does not divide ({counts}) ran padded to its next multiple."


def _modelled(study: Study) -> Iterator[str]:
    if study.setup.placement == "solo":
        yield f"The other ranks are emulated, over {study.setup.link_text}."
    if any(row.routing_seed is not None for row in study.rows):
        yield f"The routing is drawn, as {shorten(study.setup.routing)}. --routing FILE.npy takes a recorded one."
    yield from describe_estimates(study.rows, study.logs)
    if not study.model:
        return
    if study.blocks:
        yield f"A block's time is the sum of its products, and a step's is {study.blocks} blocks'. No step was run."
    else:
        yield "A block's time is the sum of its products. The file does not say how many blocks a step has."
    if some := {e.product.layer: e.blocks for e in study.entries if study.blocks and e.blocks != study.blocks}:
        shares = ", ".join(f"{layer} in {blocks}" for layer, blocks in some.items())
        yield f"The block is the mean of all {study.blocks}, which differ: {shares}."
    if set(study.layers) & set(EXPERT_LAYERS):
        yield (
            "The experts that a token uses are timed as one GEMM. It has their FLOPs and traffic but reads fewer "
            "weights, so at few tokens the real layer is slower."
        )


def _uncounted(study: Study) -> Iterator[str]:
    if not study.model:
        return
    norms = "" if study.setup.epilogue else " norms,"
    activations = "the router, activations outside the routed experts" if study.routed_rows else "activations"
    yield f"Attention,{norms} {activations}, embeddings and any layer that has no collective."
    for op, pair in _lone_operators(study):
        yield f"The block's other half: this run has only {op}. Sweep with --op {pair}."
    if len(study.routed_rows) == len(study.rows):
        yield "Attention's projections, dense MLPs and shared experts. Add ag-gemm,gemm-rs to --op for those."
    if study.routed_rows:
        yield "The routed experts' backward pass, for which agg has no kernel."
    elif study.passes == [FORWARD]:
        yield "The backward pass, which --backward adds."
