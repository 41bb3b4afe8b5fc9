"""A run's rows in groups that answer one question each, and their sums over a transformer block."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from agg.benchmark.plan.cases import GRADIENTS, PHASES
from agg.benchmark.plan.models.lookup import PRESETS
from agg.benchmark.plan.models.transformer import EXPERT_LAYERS
from agg.benchmark.plan.nccl_log import NcclLog
from agg.benchmark.records.results import Results, Row
from agg.benchmark.report.answer.options import winning_options
from agg.benchmark.report.labels import Setup, device_of, setup_of, shorten
from agg.benchmark.report.nccl_estimate import estimate_nccl
from agg.benchmark.report.ranking import UNFUSED, Ranking, rank
from agg.ops.registry import OPERATORS, operator_of

FORWARD, TRAINING = "forward", "forward + backward"
# Each pair is the two halves of some layers. Any other operator is another way to run some, and is summed apart.
PAIRS = ("ag-gemm", "gemm-rs"), ("dispatch-gemm", "gemm-combine")


class Product(NamedTuple):
    """One GEMM of a block. Without a model, `layer` is the operator."""

    layer: str
    phase: str

    def __str__(self) -> str:
        return self.layer if self.phase == FORWARD else f"{self.layer}, {self.phase}"


class Entry(NamedTuple):
    row: Row
    product: Product
    tokens: int
    blocks: int | None
    ranking: Ranking | None  # None for a row that failed or has not run
    options: str = ""  # with which this row won, if its product has several

    @property
    def best_ms(self) -> float | None:
        return self.ranking.median_ms(self.ranking.choice) if self.ranking else None

    @property
    def unfused_ms(self) -> float | None:
        return self.row.median_ms(UNFUSED)


class Total(NamedTuple):
    """A block's linear layers together. A time is None if any of them lacks it."""

    world: int
    tokens: int
    unfused_ms: float | None
    best_ms: float | None
    nccl_estimate_ms: float | None
    blocks: int | None

    @property
    def speedup(self) -> float | None:
        return self.unfused_ms / self.best_ms if self.unfused_ms and self.best_ms else None

    @property
    def saved_ms(self) -> float | None:
        """Per step, or per block if their number is unknown."""
        return (self.unfused_ms - self.best_ms) * (self.blocks or 1) if self.unfused_ms and self.best_ms else None


@dataclass(frozen=True)
class Study:
    """One model, or the bare shapes, of one run on one set-up, over worlds and token counts."""

    run: str
    model: str | None
    setup: Setup  # with no world; with no operator if that is one of the `PAIRS`
    entries: Sequence[Entry]  # of a product's rows with different options, the fastest
    rows: Sequence[Row]
    logs: Sequence[NcclLog]

    @property
    def name(self) -> str:
        way = f" with {shorten(self.setup.op)}" if self.setup.op else ""
        routing = f", routing {shorten(self.setup.routing)}" if self.setup.routing else ""
        return shorten(self.model or "shapes") + way + routing

    @property
    def routed_rows(self) -> list[Row]:
        return [row for row in self.rows if row.experts]

    @property
    def scope(self) -> str:
        """What its sums are over. Sums over different parts of a block do not belong side by side."""
        if self.model and self.routed_rows:
            return "One block" if len(self.routed_rows) < len(self.rows) else "One block's routed experts"
        return f"One block's layers with {shorten(self.setup.op)}" if self.setup.op else "One block"

    @property
    def has_link(self) -> bool:
        return any(row.has_link for row in self.rows)

    @cached_property
    def worlds(self) -> list[int]:
        return sorted({entry.row.world for entry in self.entries})

    @cached_property
    def products(self) -> list[Product]:
        """Phase by phase, each in the sweep's order."""
        found = list(dict.fromkeys(entry.product for entry in self.entries))
        phases = list(dict.fromkeys([FORWARD, *(product.phase for product in found)]))
        return sorted(found, key=lambda product: phases.index(product.phase))

    @property
    def layers(self) -> list[str]:
        return list(dict.fromkeys(product.layer for product in self.products))

    @property
    def passes(self) -> list[str]:
        return [FORWARD, TRAINING] if any(product.phase != FORWARD for product in self.products) else [FORWARD]

    @cached_property
    def blocks(self) -> int | None:
        """Every block has attention, so some layer is in all of them."""
        counts = [entry.blocks or 0 for entry in self.entries]
        return max(counts) if all(counts) else None

    def curves(self, world: int) -> dict[Product, list[Entry]]:
        """Each product's entries, by ascending tokens."""
        curves: dict[Product, list[Entry]] = {product: [] for product in self.products}
        for entry in sorted(self.entries, key=lambda entry: entry.tokens):
            if entry.row.world == world:
                curves[entry.product].append(entry)
        return {product: curve for product, curve in curves.items() if curve}

    def products_in(self, pass_name: str) -> set[Product]:
        """Also the gradients that a sweep which ended early never reached."""
        if pass_name == FORWARD:
            return {product for product in self.products if product.phase == FORWARD}
        trained = {entry.product.layer for entry in self.entries if entry.row.op in GRADIENTS}
        return {*self.products, *(Product(layer, phase) for layer in trained for phase in PHASES)}

    def totals(self, pass_name: str) -> list[Total]:
        """By world and then tokens. Only for a model."""
        wanted = self.products_in(pass_name)
        groups: dict[tuple[int, int], list[Entry]] = {}
        for entry in self.entries:
            group = groups.setdefault((entry.row.world, entry.tokens), [])
            group += [entry] if entry.product in wanted else []
        return [self._total(*key, groups[key], len(groups[key]) == len(wanted)) for key in sorted(groups)]

    def _total(self, world: int, tokens: int, entries: Sequence[Entry], complete: bool) -> Total:
        def summed(times_ms: Iterable[float | None]) -> float | None:
            """A layer that only some blocks have counts by their share."""
            times_ms = list(times_ms)
            if not complete or None in times_ms:
                return None
            shares = [(entry.blocks or 0) / self.blocks if self.blocks else 1 for entry in entries]
            return sum((ms or 0) * share for ms, share in zip(times_ms, shares, strict=True))

        # Without a collective there is nothing to estimate.
        estimates_ms = [self.estimate_ms(e) if operator_of(e.row.op).collective else e.unfused_ms for e in entries]
        unfused_ms, best_ms = summed(e.unfused_ms for e in entries), summed(e.best_ms for e in entries)
        return Total(world, tokens, unfused_ms, best_ms, summed(estimates_ms), self.blocks)

    def estimate_ms(self, entry: Entry) -> float | None:
        estimate = estimate_nccl(entry.row, self.logs)
        return estimate and estimate.ms


Groups = dict[tuple[str | None, Setup], list[Entry]]


def find_studies(runs: Mapping[str, Results], logs: Sequence[NcclLog] = ()) -> list[Study]:
    """`runs` are by the name that the report gives each. Models come before bare shapes."""
    studies = []
    for run, results in runs.items():
        groups: Groups = {}
        for row in results.rows:
            model, entry = _read_role(row)
            apart = model is not None and row.op in OPERATORS and not any(row.op in pair for pair in PAIRS)
            setup = setup_of(row, device_of(results))._replace(op=row.op if apart else "", world=0)
            if row.op != "gather":
                groups.setdefault((model, setup), []).append(entry)
        studies += [
            Study(run, model, setup, _fastest_of_each(entries, model), [entry.row for entry in entries], logs)
            for (model, setup), entries in _with_dense_layers(groups).items()
            if any(entry.ranking for entry in entries)
        ]
    return sorted(studies, key=lambda study: study.model is None)


def _with_dense_layers(groups: Groups) -> Groups:
    """A model's other layers join each routing and way of its experts, and so make a whole block."""
    joined = dict(groups)
    for (model, setup), routed in groups.items():
        dense = model, setup._replace(op="", routing=None)
        if model and setup.routing and dense in groups:
            joined[model, setup] = [e for e in groups[dense] if e.product.layer not in EXPERT_LAYERS] + routed
            joined.pop(dense, None)
    return joined


def _read_role(row: Row) -> tuple[str | None, Entry]:
    """Older rows have only a label: the model's name, a space and the layer's."""
    model, layer = row.model, row.layer
    if not (model and layer):
        model, _, layer = (row.label or "").rpartition(" ")
    blocks = row.blocks or (PRESETS[model].blocks if model in PRESETS else None)
    product = Product(shorten(layer if model else row.op), shorten(row.phase or FORWARD))
    return model or None, Entry(row, product, row.tokens or row.m, blocks, rank(row))


def _fastest_of_each(entries: Sequence[Entry], model: str | None) -> list[Entry]:
    alike: dict[object, list[Entry]] = {}
    for entry in entries:
        size = entry.tokens if model else (entry.row.shape, entry.row.mixture)
        alike.setdefault((entry.row.world, entry.product, size), []).append(entry)
    return list(map(_fastest, alike.values()))


def _fastest(group: Sequence[Entry]) -> Entry:
    winner = min(group, key=_fastest_first)
    return winner._replace(options=winning_options(winner.row, [entry.row for entry in group]))


def _fastest_first(entry: Entry) -> tuple[bool, float]:
    """By agg's kernel where it was timed, since the options steer only that."""
    return entry.ranking is None, entry.row.median_ms("fused") or entry.best_ms or 0.0
