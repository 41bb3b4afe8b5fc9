"""The docs agree with the code and with results/."""

import ast
import re
import tomllib

import pytest

from agg.benchmark.records import store
from agg.config.option_values import OPTION_NAMES
from scripts.write_docs import current_files
from tests.commands import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NOT_SWEEPS = ("host-call", "mlp-block", "tuned")
RUNS = sorted(path for path in (ROOT / "results").glob("*.json") if not path.stem.startswith(NOT_SWEEPS))


def test_what_is_generated_is_current():
    stale = [path.name for path, text in current_files().items() if path.read_text() != text]
    assert not stale, "run: python scripts/write_docs.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_option_is_described():
    page = (ROOT / "docs" / "sweeps.md").read_text()
    assert [name for name in OPTION_NAMES if f"`{name}`" not in page] == []


@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_the_published_runs_open_and_passed(run):
    assert {row.status for row in store.load(run).rows} == {"ok"}


def test_the_published_search_opens_and_finished():
    path = ROOT / "results" / "tuned.json"
    assert {search.status for search in store.as_tuning(store.read_document(path), path).searches} == {"finished"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_are_valid_toml_or_python(page):
    for language, text in re.findall(r"```(toml|python)\n(.*?)```", page.read_text(), re.DOTALL):
        assert tomllib.loads(text) if language == "toml" else ast.parse(text).body
