"""The report as text."""

from collections.abc import Sequence

from agg.benchmark.report.answer.basis import basis, in_brief
from agg.benchmark.report.answer.studies import Study
from agg.benchmark.report.answer.tables import block_table, shape_table, side_by_side
from agg.benchmark.report.answer.verdicts import NO_LINK, describe_pass, headlines, layer_sentences
from agg.benchmark.report.grid import Notes, Part, print_parts


def print_answer(studies: Sequence[Study]) -> None:
    print_parts(answer_parts(studies))


def answer_parts(studies: Sequence[Study]) -> list[Part]:
    parts: list[Part] = []
    for comparison in side_by_side(studies):
        parts += [
            Notes([*comparison.keys, comparison.caption], f"Side by side: {comparison.title}"),
            comparison.grid,
        ]
    for study in studies:
        parts.append(
            Notes([f"{study.name} ({study.run})", study.setup.title, study.setup.subtitle, in_brief(study)])
        )
        parts.append(Notes(list(map(str, headlines(study))) if study.has_link else [NO_LINK]))
        parts += _model_parts(study) if study.model else [shape_table(study)]
        parts += basis(study)
    return parts


def _model_parts(study: Study) -> list[Part]:
    parts: list[Part] = []
    for name in study.passes:
        parts += [Notes([describe_pass(study, name)]), block_table(study, name)]
    return parts + [
        Notes(layer_sentences(study, world), f"World {world}: each layer's winner, by tokens")
        for world in study.worlds
    ]
