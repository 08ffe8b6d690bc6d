"""Reads CSV files as people and spreadsheets save them. Errors name the line and the cause."""

import csv
import io
import math
import re
import unicodedata
import warnings
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from typing import TypeVar

import charset_normalizer

from flatout.runtime.files import BadFileError, StrPath, read_bytes

T = TypeVar("T")

SIZE_LIMIT = 64 << 20  # About half a million samples.
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 50
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "y", "t"), True),
    **dict.fromkeys(("0", "0.0", "false", "no", "n", "f"), False),
}
_COMMENT = re.compile(r"#(?![A-Z#])")  # Not a spreadsheet's #DIV/0! or ####.
_NUMBER = re.compile(r"\+?[0-9]{1,18}([.,][0-9]{0,18})?([eE]\+?[0-9]{1,2})?")
_GROUPED_COUNT = re.compile(r"[1-9][0-9]{0,2}([.,'’_\s])[0-9]{3}(?:\1[0-9]{3}){0,4}")


class Table:
    """A file whose header, after any title lines, has at least the columns in `required`."""

    def __init__(self, path: StrPath, required: Collection[str]) -> None:
        self.path = path
        self.decimal_mark: str | None = None
        self.cut_line: int | None = None  # Known once the rows have been read.
        self._lines = list(io.StringIO(_text(path), newline=None))
        self._header_index, self._delimiter, self.columns = self._find_header(required)
        self.title = self._lines[: self._header_index]
        for name in self.columns:
            if name and self.columns.count(name) > 1:
                raise self.error(self._header_index + 1, f"the column {name!r} appears twice")

    def require(self, columns: Collection[str]) -> None:
        if missing := [name for name in columns if name not in self.columns]:
            raise self.error(self._header_index + 1, f"the header lacks {', '.join(missing)}")

    def rows(self) -> Iterator["Row"]:
        """Every row but blank ones, comments, and the headers of files that were joined."""
        start = self._header_index + 1
        title = {line.strip() for line in self.title}
        lines = (
            "\n" if _COMMENT.match(line) or line.strip() in title else line
            for line in self._lines[start:]
        )
        reader = csv.reader(lines, delimiter=self._delimiter, skipinitialspace=True)
        last = max(number for number, line in enumerate(self._lines, 1) if line.strip())
        end = start
        try:
            for cells in reader:
                line, end = end + 1, start + reader.line_num
                if line < min(end, last) and "".join(self._lines[line - 1 : end]).count('"') % 2:
                    raise self.error(line, "it opens a quote that is not closed")
                cells = [cell.strip() for cell in cells]
                if any(cells) and not self._is_header(cells):
                    has_line_end = self._lines[end - 1].endswith("\n")
                    yield Row(self, line, cells, is_last=end >= last, has_line_end=has_line_end)
        except csv.Error as error:
            raise self.error(end + 1, str(error)) from error

    def leave_out_cut(self, row: "Row") -> None:
        self.cut_line = row.line
        self.warn(f"line {row.line} was cut short, and is left out")

    def error(self, line: int, cause: str) -> BadFileError:
        return BadFileError(self.path, f"line {line}: {cause}")

    def warn(self, message: str) -> None:
        warnings.warn(f"{self.path}: {message}", stacklevel=2)

    def _is_header(self, cells: list[str]) -> bool:
        return all(
            _column_name(cell) == name for cell, name in zip(cells, self.columns, strict=False)
        ) and len(cells) >= len(self.columns)

    def _find_header(self, required: Collection[str]) -> tuple[int, str, list[str]]:
        for index, line in enumerate(self._lines[:_MOST_TITLE_LINES]):
            for delimiter in _DELIMITERS if not line.lstrip('"').startswith("{") else ():
                cells = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
                names = [_column_name(cell) for cell in next(cells, [])]
                if set(required) <= set(names):
                    return index, delimiter, names
        if not any(line.strip() for line in self._lines):
            raise BadFileError(self.path, "is empty")
        if any("\0" in line for line in self._lines[:_MOST_TITLE_LINES]):
            raise BadFileError(
                self.path,
                "is not text, or is UTF-16 that is damaged or has no byte-order mark; "
                "save it as CSV in UTF-8",
            )
        cause = f"no header with the columns {', '.join(required)} in this line or the next ones"
        raise self.error(1, cause)


class Row:
    """A line's cells, by column. A column that the table lacks reads as an empty cell."""

    def __init__(
        self, table: Table, line: int, cells: list[str], *, is_last: bool, has_line_end: bool
    ) -> None:
        self.line = line
        self.cells = cells
        self.is_last = is_last
        self.has_line_end = has_line_end
        self._table = table
        self._by_column = dict(zip(table.columns, cells, strict=False))
        self._surplus = [cell for cell in cells[len(table.columns) :] if cell]

    def error(self, cause: str) -> BadFileError:
        return self._table.error(self.line, cause)

    def text(self, column: str) -> str:
        if self._surplus:
            raise self.error(
                f"it has more cells than the header's {len(self._table.columns)}; "
                "a number with a comma needs quotes, or semicolons between cells"
            )
        return self._by_column.get(column, "")

    def word(self, column: str, meanings: Mapping[str, T], default: T | None = None) -> T:
        text = self.text(column).lower()
        if not text and default is not None:
            return default
        if text not in meanings:
            raise self._bad(column, f"one of {', '.join(meanings)}")
        return meanings[text]

    def flag(self, column: str, default: bool | None = None) -> bool:
        return self.word(column, _FLAGS, default)

    def count(self, column: str, default: int | None = None, *, at_least: int = 1) -> int:
        text = self.text(column)
        if not text and default is not None:
            return default
        if re.fullmatch(r"[0-9]{1,3}[.,]000", text):
            raise self._bad(column, f"written as {text[:-4]} or {text[:-4]}000, whichever is meant")
        value = -1
        if _GROUPED_COUNT.fullmatch(text):
            value = int(re.sub(r"\D", "", text))
        elif _NUMBER.fullmatch(text):
            number = Decimal(text.replace(",", "."))
            # 5.03E+04 has lost the very digits that alignment depends on.
            if number == int(number) and int(number.as_tuple().exponent) <= 0:
                value = int(number)
        if value < at_least:
            raise self._bad(column, f"a whole number with all its digits, at least {at_least}")
        return value

    def duration(self, column: str) -> float:
        """A positive number. A file has one decimal mark, so that 1,234 cannot be misread."""
        text = self.text(column)
        for mark in ".,":
            if mark in text:
                self._table.decimal_mark = self._table.decimal_mark or mark
                if mark != self._table.decimal_mark:
                    expected = self._table.decimal_mark
                    raise self._bad(column, f"written with {expected!r} alone, as the decimal mark")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not 1e-12 < value < 1e12:
            raise self._bad(column, "a positive number of milliseconds")
        return value

    def _bad(self, column: str, allowed: str) -> BadFileError:
        text = self.text(column)
        return self.error(
            f"{column} is {repr(text[:40]) if text else 'empty'}; it must be {allowed}"
        )


def _text(path: StrPath) -> str:
    # Rows of digits have no language to judge an encoding by. So none is refused for how its text
    # looks, and with a sample of one byte the first that fits is taken. Latin-1 fits any bytes.
    decoded = charset_normalizer.from_bytes(
        read_bytes(path, size_limit=SIZE_LIMIT),
        cp_isolation=["utf_16", "utf_8", "cp1252", "latin_1"],
        threshold=math.inf,
        steps=1,
        chunk_size=1,
        preemptive_behaviour=False,
    ).best()
    # Joined files have byte-order marks inside, and `copy` on Windows ends them with Ctrl-Z.
    return unicodedata.normalize("NFKC", str(decoded)).replace("\ufeff", "").rstrip("\x1a")


def _column_name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().lower())
