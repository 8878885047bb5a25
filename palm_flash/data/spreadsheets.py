"""CSV and TSV as spreadsheets and people write them: a title above the header, any of three delimiters, a footer."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice

from palm_flash.data.files import BadData

MAX_HEADER_LINE = 20
NO_DELIMITER = "\x1f"  # one column has none, so commas in its text are text
FOOTER = re.compile(r"((grand |sub)?totals?|sum|average|avg\.?|mean|median|count)( (rating|score))?:?", re.IGNORECASE)
NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[\d.,]+%?|true|false", re.IGNORECASE)


class RowError(BadData):
    """A fault in the row that starts at `line`."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


class TableRow(dict[str, str]):
    decimal_comma = False  # spreadsheets use semicolons where the comma is decimal


def field_name(header: str) -> str:
    """A column's name as it is compared: case and outer spaces do not matter."""
    return header.replace("\ufeff", "").strip().lower()


def read_table(lines: Iterator[str], known: Collection[str], max_characters: int) -> Iterator[tuple[int, TableRow]]:
    """(line, row) for the rows below the header, which is a line that holds one of the `known` names."""
    csv.field_size_limit(max(csv.field_size_limit(), max_characters))
    head = list(islice(lines, MAX_HEADER_LINE))
    if not head:
        return
    skipped, delimiter = _find_header(head, known)
    line, size, raw = skipped + 1, 0, []

    def measured() -> Iterator[str]:
        nonlocal size
        for text in chain(head[skipped:], lines):
            if (size := size + len(text)) > max_characters + 1:
                too_long = f"the record has more than {max_characters:,} characters"
                raise RowError(line, f"{too_long}; shorten or split it, or close its quote")
            raw.append(text)
            yield text

    # Spaces after a delimiter are layout only if the header has them too: a response may well begin with one.
    reader = csv.reader(measured(), delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in head[skipped])
    names: list[str] = []
    try:
        for cells in reader:
            filled = max((i + 1 for i, cell in enumerate(cells) if cell.strip()), default=0)
            as_names = [field_name(cell) for cell in cells[:filled]]
            if not names:
                names = as_names
                if twice := [name for name in names if name in known and names.count(name) > 1]:
                    raise RowError(line, f"two columns are named '{twice[0]}'; rename one")
            elif filled > len(names):
                raise RowError(line, f"{filled} cells under {len(names)} columns; quote text that holds {delimiter!r}")
            elif delimiter == "\t" and _merges_rows(raw, names):
                raise RowError(line, 'a lone " joins this row to the next; quote the whole cell, with "" for each "')
            elif filled and (as_names != names or len(names) == 1):  # tables joined end to end repeat their header
                row = TableRow(zip(names, cells))
                row.decimal_comma = delimiter == ";"
                yield line, row
            line, size = skipped + reader.line_num + 1, 0
            raw.clear()
    except csv.Error as error:
        raise RowError(line, f'a quote is out of place ({error}); quote the whole cell, with "" for each "') from error


def is_table(lines: list[str], known: Collection[str]) -> bool:
    """Whether lines have a header, or else all the same number of tabs."""
    for index, text in enumerate(lines):
        cells, delimiter = _header_cells(text, known)
        fits = index == 0 and len(cells) > 1 and f"{delimiter} " not in text and not _is_prose(cells)
        if fits or sum(cell in known for cell in cells) > max(len(cells) / 2, 1):
            return True
    tabs = {text.strip().count("\t") for text in lines}
    return len(lines) > 2 and len(tabs) == 1 and tabs != {0}


def _find_header(head: list[str], known: Collection[str]) -> tuple[int, str]:
    """How many title and empty lines come before the header, and its delimiter."""
    found: list[tuple[int, list[str], str]] = []
    for index, text in enumerate(head):
        cells, delimiter = _header_cells(text, known)
        if cells and not _is_data(head, index, delimiter, known):
            found.append((index, cells, delimiter))
    if not found:
        raise RowError(
            1,
            f"no header in the first {MAX_HEADER_LINE} lines has a known name, such as prompt or text; "
            "add one, or say what the columns hold, as in --columns prompt=COLUMN response=COLUMN",
        )
    best, *others = found
    for other in others:
        # A title can name a field too. It gives way to a line that names more, or the same more plainly.
        (start, title, _), (index, cells, delimiter) = best, other
        before, now = ({cell for cell in line if cell in known} for line in (title, cells))
        is_plain, is_next = f"{delimiter} " not in head[index], not "".join(head[start + 1 : index]).strip(" ,;\t\n")
        names_more = len(now) > len(before) and (is_plain or is_next)
        plainer = now == before and is_plain and not _is_prose(cells)
        if (names_more or plainer) and title != cells and (len(title) != len(cells) or _is_prose(title)):
            best = other
    return best[0], best[2]


def _is_data(head: list[str], index: int, delimiter: str, known: Collection[str]) -> bool:
    """Whether a line that spells a known name is data all the same: part of a cell, or a row under the first line."""
    separator = max(",;\t", key=head[0].count) if delimiter == NO_DELIMITER else delimiter
    reader = csv.reader(head, delimiter=separator)
    rows = {0: next(reader)}  # by the line that each starts on
    while (start := reader.line_num) <= index:
        rows[start] = next(reader)
    if index not in rows:
        return True
    first, cells = ([field_name(cell) for cell in rows[line]] for line in (0, index))
    is_under_first = index and len(cells) == len(list(filter(None, first))) > 1 and f"{separator} " not in head[0]
    named = sum(cell in known for cell in cells)
    return bool(is_under_first) and named < len(cells) and (named <= 1 or any(cell in known for cell in first))


def _header_cells(text: str, known: Collection[str]) -> tuple[list[str], str]:
    """A line's filled cells and its delimiter, if a cell is a known name."""
    for delimiter in sorted(",;\t", key=text.count, reverse=True):
        cells = [field_name(cell.strip().strip('"')) for cell in text.split(delimiter)]
        if any(cell in known for cell in cells):
            return list(filter(None, cells)), delimiter if len(cells) > 1 else NO_DELIMITER
    return [], NO_DELIMITER


def _is_prose(cells: list[str]) -> bool:
    return any(" " in cell for cell in cells)


def _merges_rows(raw: list[str], names: list[str]) -> bool:
    """Whether each line of a quoted cell is a whole row by itself. Many programs write a TSV with no quoting."""
    rows = [text.strip("\n").split("\t") for text in raw if text.strip()]
    if len(rows) < 2 or any(len(row) != len(names) for row in rows):
        return False
    return "rating" not in names or all(NUMBER.fullmatch(row[names.index("rating")].strip(' "')) for row in rows)


def is_footer(row: TableRow) -> bool:
    """Whether a row is a word such as Total beside numbers."""
    cells = [cell.strip() for cell in row.values() if cell.strip()]
    words = [cell for cell in cells if not NUMBER.fullmatch(cell)]
    return len(cells) > len(words) == 1 and bool(FOOTER.fullmatch(words[0]))
