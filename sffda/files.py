"""Text, JSON, YAML and CSV files, as people and spreadsheets save them."""

import csv
import io
import json
import os
import re
import shutil
import unicodedata
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import yaml
from filelock import FileLock, Timeout

from sffda.errors import UserError

MAX_BYTES = 2_000_000_000
MAX_YAML_CHARACTERS = 5_000_000
MAX_YAML_VALUES = 500_000  # once its aliases are expanded
ROWS_AT_A_TIME = 1024
SURROGATE = re.compile("[\ud800-\udfff]")
# A spreadsheet runs a cell that starts like this. An apostrophe in front keeps it text.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def read_text(path: Path, max_bytes: int = MAX_BYTES) -> str:
    """A UTF-8 file's text, with composed accents and plain line ends."""
    try:
        if path.stat().st_size > max_bytes:
            raise UserError(f"{path} is larger than {max_bytes / 1e6:,.0f} MB. Check that it is the right file.")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    if (zero := text.find("\0")) >= 0:  # UTF-16 without its mark decodes, as letters with zeros between them.
        line = text.count("\n", 0, zero) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.")
    return unicodedata.normalize("NFC", text)


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def read_json_lines(path: Path) -> dict[int, Any]:
    """Each line's value, by line number."""
    lines = enumerate(read_text(path).split("\n"), start=1)
    return {number: parse_json(line, path, number) for number, line in lines if line.strip()}


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """JSON in which a key has one value, and whose strings can be written again."""

    def checked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        for key, value in pairs:
            if value is not values[key] and value != values[key]:
                raise UserError(f"{path} gives {key!r} two different values. Keep one.")
        return values

    where = f"{path}, line {first_line}" if "\n" not in text.strip() else path
    try:
        content = json.loads(text, object_pairs_hook=checked)
        if "\\u" in text and SURROGATE.search(json.dumps(content, ensure_ascii=False)):
            raise UserError(f"{where}: a \\u escape is half of a character, as of an emoji that was cut. Remove it.")
    except UserError:
        raise
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {first_line + error.lineno - 1}: {error.msg}. Correct the JSON.") from None
    except RecursionError:
        raise UserError(f"{where}: the JSON is nested too deeply. Check that it is the right file.") from None
    except ValueError:
        raise UserError(f"{where}: a number has too many digits. Check that it is the right file.") from None
    return content


def parse_yaml(text: str, path: Path) -> Any:
    """YAML whose every scalar is text or None. Its own guesses would make the class `no` false, and 007 7."""
    if len(text) > MAX_YAML_CHARACTERS:
        raise UserError(f"{path} has more than {MAX_YAML_CHARACTERS:,} characters. Check that it is the right file.")
    try:
        return yaml.load(re.sub(r"(?m)(?<=:)\t+|(?<![ \t])[ \t]+$", " ", text), _TextLoader)
    except RecursionError:
        raise UserError(f"{path}: the YAML is nested too deeply. Check that it is the right file.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or "a control character"
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise UserError(f"{where}: this is not valid YAML ({problem}). Correct it.") from None


class _TextLoader(yaml.BaseLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.values = 0
        self.sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Counts the values, so that a few lines of aliases cannot stand for millions."""
        before = self.values
        node = super().compose_node(parent, index)
        self.values += self.sizes.get(id(node), 1)
        self.sizes.setdefault(id(node), self.values - before)
        if self.values > MAX_YAML_VALUES:
            raise yaml.MarkedYAMLError(problem=f"it has over {MAX_YAML_VALUES:,} values", problem_mark=self.get_mark())
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("^(?:~|null|)$"), ["~", "n", ""])
_TextLoader.add_constructor("tag:yaml.org,2002:null", lambda loader, node: None)


def field_name(heading: str) -> str:
    """`File Name`, `filename` and `file_name` are one column."""
    return re.sub(r"[\W_]", "", heading.lower())


def read_csv(path: Path, columns: Sequence[str]) -> list[tuple[str, ...]]:
    """The cells of the named columns, as text."""
    wanted = [field_name(column) for column in columns]
    table = read_table(path, lambda header: set(wanted) <= set(header))
    if table is None:
        raise UserError(f"{path} has no header row with {' and '.join(columns)}. Add one.")
    return [row for row in zip(*(table[column] for column in wanted), strict=True) if any(row)]


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> dict[str, list[str]] | None:
    """Each column by its `field_name`, if a line `is_header`. That may follow a title, and decides the delimiter."""
    lines = read_text(path).split("\n")
    for start, line in enumerate(lines):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            header = [field_name(heading) for heading in line.split(delimiter)]
            if is_header(header):
                return _read_columns(path, lines, start + 1, delimiter, header)
    return None


def _read_columns(path: Path, lines: list[str], start: int, delimiter: str, header: list[str]) -> dict[str, list[str]]:
    places = {heading: index for index, heading in enumerate(header) if heading}
    if len(places) < sum(map(bool, header)):
        raise UserError(f"{path}, line {start}: the header names a column twice. Keep one.")
    width = max(places.values()) + 1
    body = io.StringIO("\n".join(line.rstrip(" ") for line in lines[start:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[width:]):
                raise csv.Error("more cells than the header has")
            if any(cell.strip() for cell in cells):
                rows.append(cells + [""] * (width - len(cells)))
    except csv.Error as error:
        fix = f"Put double quotes around a cell that holds {delimiter!r}, and double any quote inside it."
        raise UserError(f"{path}, line {start + reader.line_num}: {error}. {fix}") from None
    return {heading: [_unescaped(row[index].strip()) for row in rows] for heading, index in places.items()}


def format_csv(rows: Sequence[Mapping[str, object]], header: Sequence[str] | None = None) -> str:
    """CSV in which no cell is a formula. `read_csv` returns the cells as they were given."""
    return "".join(csv_pieces(rows, header))


def csv_pieces(rows: Iterable[Mapping[str, object]], header: Sequence[str] | None = None) -> Iterator[str]:
    """The text of `format_csv`, for rows that need not be in memory all at once."""
    coming = iter(rows)
    some = list(islice(coming, ROWS_AT_A_TIME))
    header = header or list(some[0])
    yield _csv_lines([header])
    while some:
        columns = (_escaped([str(row.get(name, "")) for row in some]) for name in header)
        yield _csv_lines(zip(*columns, strict=True))
        some = list(islice(coming, ROWS_AT_A_TIME))


def _csv_lines(rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def write_atomically(path: Path, text: str | Iterable[str]) -> None:
    with replacing(path) as partial:
        write_text(partial, text, path.name)


def write_text(path: Path, text: str | Iterable[str], name: str) -> None:
    """For a file that will be called `name`. Excel reads a CSV as UTF-8 only if it starts with a byte-order mark."""
    with TemporaryFile(dir=path.parent) as spool:  # It has no name, so a run that is killed leaves nothing.
        is_ascii = True
        for piece in [text] if isinstance(text, str) else text:
            is_ascii &= piece.isascii()
            spool.write(piece.encode())
        spool.seek(0)
        with path.open("wb") as file:
            file.write(BOM_UTF8 if name.lower().endswith(".csv") and not is_ascii else b"")
            shutil.copyfileobj(spool, file)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. A failure leaves `path` as it was."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with writing(path):
            yield partial
            flush(partial)
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name `path` in the error of a failed write. That of a full disk names no file."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = str(path)
        raise


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other runs from writing to a file."""
    lock = FileLock(path.with_name(f".{path.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise UserError(f"Another run is writing to {path}. End it, or choose another file.") from None
    try:
        yield
    finally:
        lock.release()
        Path(lock.lock_file).unlink(missing_ok=True)


def flush(path: Path) -> None:
    """Put a file on the disk before it is renamed, or a loss of power could leave the new name on an empty one."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _escaped(cells: list[str]) -> list[str]:
    return [f"'{cell}" if cell[:1] in "'=+-@\t\r" and _FORMULA.match(cell) else cell for cell in cells]


def _unescaped(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell
