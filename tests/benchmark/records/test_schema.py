import json

import jsonschema
import pytest

from tests.benchmark.records.samples import FORMAT_1
from tests.cli.invoke import invoke
from tests.commands import ROOT

SCHEMA = json.loads((ROOT / "docs" / "results.schema.json").read_text())


@pytest.mark.parametrize("path", [FORMAT_1, ROOT / "results" / "shared-4.json"], ids=lambda path: path.name)
def test_real_files_follow_the_published_schema(path):
    jsonschema.validate(json.loads(path.read_text()), SCHEMA)


def test_a_dry_run_follows_it_too():
    jsonschema.validate(json.loads(invoke("sweep", "--dry-run").out), SCHEMA)


@pytest.mark.parametrize("damage", [{"m": 0}, {"status": "fine"}, {"timings": {"fused": {"samples_ms": [1]}}}])
def test_the_schema_refuses_a_damaged_row(damage):
    document = json.loads(FORMAT_1.read_text())
    document["rows"][0] |= damage
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, SCHEMA)
