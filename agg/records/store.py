"""Results files on disk."""

import json
import re
from pathlib import Path

from pydantic import ValidationError

from agg.errors import BadInput
from agg.files import read_text, write_atomically
from agg.records.results import FORMAT, Results

# A JSON string cannot hold a bare line break, so this matches only real lists of numbers.
_NUMBER_LIST = re.compile(r"\[\n[-+0-9.e,\s]+\]")


def dumps(results: Results) -> str:
    """Indented, but with each list of samples on one line."""
    text = results.model_dump_json(indent=2, exclude_none=True)
    return _NUMBER_LIST.sub(lambda found: json.dumps(json.loads(found[0])), text) + "\n"


def save(results: Results, path: Path, overwrite: bool) -> None:
    write_atomically(path, dumps(results).encode(), overwrite)


def load(path: Path) -> Results:
    text = read_text(path, "results file")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not whole JSON ({error}). Name a file that agg sweep wrote.") from None
    if not isinstance(document, dict) or type(document.get("format")) is not int or document["format"] < 1:
        raise BadInput(f"{path} is not an agg results file. Name a file that agg sweep wrote.")
    if document["format"] > FORMAT:
        raise BadInput(f"{path} has format {document['format']}, and this agg reads format {FORMAT}. Upgrade agg.")
    try:
        return Results.model_validate(document)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise BadInput(
            f"{path} is damaged at {where}: {first['msg']}. Restore it, or run its sweep again."
        ) from None
