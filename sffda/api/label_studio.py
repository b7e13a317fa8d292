"""Predictions as tasks that Label Studio imports, each with its pre-annotation."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote


def task_lines(rows: Iterable[Mapping[str, Any]]) -> Iterator[str]:
    """A JSON list, for its Image Classification template, with DATA's folder as its local files' root."""
    separator = "[\n"
    for row in rows:
        choice = {"from_name": "choice", "to_name": "image", "type": "choices", "value": {"choices": [row["label"]]}}
        prediction = {"model_version": "sffda", "score": row["score"], "result": [choice]}
        data = {"image": f"/data/local-files/?d={quote(row['file_name'])}", "file_name": row["file_name"]}
        yield separator + json.dumps({"data": data, "predictions": [prediction]}, ensure_ascii=False)
        separator = ",\n"
    yield "\n]\n"
