"""The results format as a JSON Schema."""

from typing import Any

from agg.benchmark.records.results import FORMAT, Results, Row


def results_schema() -> dict[str, Any]:
    schema = Results.model_json_schema(mode="serialization")
    # A derived figure is left out of a row that lacks the times for it.
    row = schema["$defs"]["Row"]
    row["required"] = [name for name in row["required"] if name not in Row.model_computed_fields]
    schema["required"].insert(0, "format")
    schema["properties"]["format"]["const"] = FORMAT
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
