import json

import pytest

from agg.benchmark.records import store
from agg.errors import BadInput
from tests.benchmark.records.samples import FORMAT_1, make_results, make_row


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


def holds(whole, part):
    """Whether `whole` is `part`, apart from added fields."""
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_saved_results_load_unchanged(path):
    odd = make_row({"fused": 1e-6}, status="failed", error='[\n 1, 2\n] "é"')
    results = make_results(make_row(), odd)
    store.save(results, path, overwrite=False)
    assert store.load(path) == results
    assert json.loads(path.read_text())["rows"][0]["limit_ratio"] == 1.25


def test_a_real_file_of_format_1_opens_whole():
    results = store.load(FORMAT_1)
    assert [(row.shape, row.launched["comm_ctas"]) for row in results.rows] == [
        ((64, 32, 64), 2),
        ((128, 32, 64), 4),
    ]
    assert holds(json.loads(store.dumps(results)), json.loads(FORMAT_1.read_text()))


def test_added_fields_are_ignored_and_ratios_come_from_the_times(path):
    document = json.loads(store.dumps(make_results()))
    document["rows"][0] |= {"clock_mhz": 1980, "speedup": 99.0}
    path.write_text(json.dumps(document))
    assert store.load(path).rows[0].speedup == 1.3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("size,ms", "is not JSON"),
        pytest.param(FORMAT_1.read_text()[:900], "is truncated", id="cut short"),
        pytest.param("[" * 100_000, "is not JSON", id="endless nesting"),
        ("[1, 2]", "not an agg results file"),
        ('{"sizes": [4096]}', "not an agg results file"),
        ('{"sizes": [4096], "fused_ms": [1.0]}', "is in mKernel's format"),
        ('{"format": true, "rows": []}', "not an agg results file"),
        ('{"format": 0, "rows": []}', "not an agg results file"),
        ('{"format": 2, "runs": []}', "has the newer format 2, .* Upgrade agg"),
        ('{"format": 1, "environment": {}}', "damaged at rows"),
    ],
)
def test_a_foreign_or_newer_file_is_refused_as_what_it_is(path, text, message):
    path.write_text(text)
    with pytest.raises(BadInput, match=rf"run\.json .*{message}"):
        store.load(path)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("m", "8000"),
        ("world", 0),
        ("status", "fine"),
        ("link_bytes_per_s", 1e-320),
        ("timings", {"fused": {"median_ms": float("nan"), "samples_ms": [1]}}),
        ("timings", {"fused": {"median_ms": 1, "samples_ms": [0]}}),
        ("timings", {"fused": {"median_ms": 1, "samples_ms": []}}),
    ],
)
def test_a_damaged_field_is_named(path, field, value):
    document = json.loads(store.dumps(make_results()))
    document["rows"][0][field] = value
    path.write_text(json.dumps(document))
    with pytest.raises(BadInput, match=f"damaged at rows.0.{field}"):
        store.load(path)


def test_a_file_in_which_a_tool_made_every_number_a_float_opens(path):
    path.write_text(json.dumps(json.loads(FORMAT_1.read_text(), parse_int=float)))
    assert '"format": 1.0' in path.read_text()
    assert store.dumps(store.load(path)) == store.dumps(store.load(FORMAT_1))


def test_a_results_file_may_be_larger_than_other_inputs(path, monkeypatch):
    monkeypatch.setattr("agg.files.MAX_INPUT_BYTES", 100)
    store.save(make_results(), path, overwrite=False)
    assert store.load(path) == make_results()
    path.write_bytes(bytes(101))
    with pytest.raises(BadInput, match="is over"):
        store.load(path)
