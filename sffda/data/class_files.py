"""Class files: JSON, YAML, or a list as someone types it or saves it from a spreadsheet."""

import csv
import logging
import re
from pathlib import Path
from typing import Any

from sffda.errors import UserError
from sffda.files import field_name, parse_json, parse_yaml, read_text

log = logging.getLogger(__name__)

MAX_BYTES = 50_000_000
_HEADINGS = re.compile("class(es|names?|labels?|list)?|categor(y|ies)(names?)?|labels|names")
_HEADINGS_OR_CLASSES = re.compile(r"\w*(label|name|type)|species|breeds?|kinds?|tags?")
_TITLE = re.compile(r"# .*|.*:|.*\bclasses\b.*", re.IGNORECASE)

type Rows = dict[int, list[str]]  # from line number to cells


def read_class_file(path: Path, limit: int) -> Any:
    """A list of names, or a mapping as the file has it. A file of more than `limit` lines is not examined."""
    if not path.exists():
        raise UserError(f"There is no class file {path}. Give a file, or two or more names as --classes a,b.")
    text = read_text(path, MAX_BYTES)
    if path.suffix.lower() == ".json":
        return parse_json(text, path)
    if text.count("\n") > 3 * limit:
        raise UserError(f"{path} has too many lines. Give at most {limit:,} class names.")
    if path.suffix.lower() in (".yaml", ".yml") or text.strip()[:1] + text.strip()[-1:] in ("[]", "{}"):
        return _names_in_yaml(parse_yaml(text, path), path)  # It covers JSON's lists and Python's.
    lines = {number: line for number, line in enumerate(text.split("\n"), start=1) if line.strip(" \t,;")}
    while len(lines) > 1 and _TITLE.fullmatch(lines[first := next(iter(lines))].strip(" \t,;")):
        if re.search("[\t,;]", lines[first].strip(" \t,;")) and not lines[first].startswith("# "):
            break  # a row of headings
        log.warning("%s, line %d: took %r for a title, not a class.", path, first, lines.pop(first).strip())
    try:
        return _names(path, _cells(path, lines))
    except csv.Error as error:
        raise UserError(f"{path} is not a list of names: {error}. Check that it is the right file.") from None


def _names_in_yaml(content: Any, path: Path) -> Any:
    """YOLO's data.yaml has them under `names`, as a list or by number."""
    if isinstance(content, dict):
        content = content.get("names", content.get("classes", content))
    if isinstance(content, dict) and all(str(key).isdecimal() for key in content):
        return [content[key] for key in sorted(content, key=int)]
    if isinstance(content, dict) and content.keys() & {"train", "val", "nc", "asked"}:
        raise UserError(f"{path} is YAML without `names`. List the classes under that key.")
    return content


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def _cells(path: Path, lines: dict[int, str]) -> Rows:
    """In a text file, a comma or a semicolon that only some lines have is part of a name."""
    texts = list(lines.values())
    divides = {
        "\t": any("\t" in line.strip() for line in texts),
        ";": 2 * sum(";" in line for line in texts) > len(texts),
        ",": _is_table(path) or all("," in line for line in texts[:-1]),
    }
    if (delimiter := next((mark for mark, found in divides.items() if found), None)) is None:
        return {number: [line.strip()] for number, line in lines.items()}
    rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in texts)
    return {number: [cell.strip() for cell in row] for number, row in zip(lines, rows, strict=True)}


def _names(path: Path, rows: Rows) -> list[str]:
    for at, number in enumerate(list(rows)[:4] if len(rows) > 1 else ()):
        body = [row for line, row in rows.items() if line > number]
        if (column := _column_of_names(path, number, rows[number], body, first=at == 0)) is not None:
            if at:
                log.warning("%s: took line %d for the heading, and those above it for a title.", path, number)
            return [row[column] for row in _by_number(body) if len(row) > column]

    filled = [list(filter(None, cells)) for cells in rows.values()]
    if len(filled) > 1 and all(len(cells) == 2 and cells[0].isdecimal() for cells in filled):
        return [name for _, name in sorted(filled, key=lambda cells: int(cells[0]))]
    for number, cells in zip(rows, filled, strict=True):
        if len(cells) > 1 < len(filled):
            raise UserError(
                f"{path}, line {number} has {len(cells)} cells. Keep one name on a line, or head its column 'class'. "
                "If the names hold commas, give them as a JSON list."
            )
    return [name for cells in filled for name in cells]


def _column_of_names(path: Path, number: int, cells: list[str], body: list[list[str]], first: bool) -> int | None:
    """Which column holds the names, if these `cells` are the heading."""
    tabular = _is_table(path) or len(cells) > 1
    if not (first or tabular):
        return None
    words = list(map(field_name, cells))
    sure = [column for column, word in enumerate(words) if _HEADINGS.fullmatch(word)]
    likely = [column for column, word in enumerate(words) if first and _HEADINGS_OR_CLASSES.fullmatch(word)]
    stands_out = first and len(body) > 1 and cells[0].istitle() and all(row[0].islower() for row in body)
    if not (sure or (likely and tabular)) and (likely or (stands_out and words[0] == cells[0].lower())):
        raise UserError(
            f"{path}, line {number}: is {cells[0]!r} a heading? Remove it, or move it down if it is a class."
        )
    # Under `class,name`, the first column holds ids.
    worded = [column for column in sure + likely if not all("".join(row[column:][:1]).isdecimal() for row in body)]
    columns = [column for column in sure if column in worded] or worded or sure or likely
    return columns[0] if len(columns) == 1 else None


def _by_number(rows: list[list[str]]) -> list[list[str]]:
    """In the order of a column that counts the rows, if there is one: labels may refer to it."""
    for column in zip(*rows, strict=False):
        numbers = [int(cell) for cell in column if cell.isdecimal() and len(cell) < 9]
        if sorted(numbers) in (list(range(len(rows))), list(range(1, len(rows) + 1))):
            return [row for _, row in sorted(zip(numbers, rows, strict=True))]
    return rows
