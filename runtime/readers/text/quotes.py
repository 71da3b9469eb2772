"""Which quotes of a table enclose a cell, and which are only text: a ditto mark, an inch, or a pair around a word.

The csv module lets any quote at a cell's start run on to the next one, over separators and whole rows.
"""

import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TypeAlias

from graphkiln.runtime.errors import InputError
from graphkiln.runtime.readers.text.files import File

Line: TypeAlias = tuple[int, str]

_LONGEST_CELL = 1 << 17  # Characters. A quote that is not closed within so many is a stray one.
_INSIDE = r'(?:[^"]++|"")*+'
_STILL_INSIDE = re.compile(_INSIDE)


def split_cells(text: str, separator: str, width: int = 0) -> list[str]:
    """A quote encloses a cell only if its partner ends that cell. The separator " " stands for a run of spaces.

    Two ditto marks look like quotes around a separator. They are read as quotes only if the row would otherwise have
    more cells than `width`.
    """
    paired = [_content(found) for found in _cells(text, separator)]
    if width and len(paired) >= width:
        return paired
    # Hardly any cell holds a tab, so there a short row is one whose quotes are all text.
    if separator == "\t" and len(plain := text.split(separator)) == width:
        return plain
    apart = [_content(found) for found in _cells(text, separator, dittos=True)]
    return apart if len(apart) <= (width or len(apart)) and apart.count('"') > 1 else paired


def joined_lines(
    file: File, lines: Iterator[Line], separator: str, is_row: Callable[[Sequence[str]], bool]
) -> Iterator[Line]:
    """A header and its rows, each with its first line's number. A cell may have line breaks, but take in no row.

    A line is a row if it has as many cells as the header, or if `is_row` says so of its cells.
    """
    ahead, width, tight = deque[Line](), 0, False

    def whole(line: str, count: int) -> bool:
        # In a file with no space after its separators, one that has a space after it is punctuation.
        cells = split_cells(line.replace(f"{separator} ", "_") if tight else line, separator, count)
        return len(cells) == count or is_row(split_cells(line, separator, count))

    while line := ahead.popleft() if ahead else next(lines, None):
        number, text = line
        while (opened := _open_cell(text, separator)) is not None and (rest := _rest(ahead, lines, separator)):
            closing = _STILL_INSIDE.match(rest[-1])
            if not opened.split(separator)[0].strip() and closing and closing[0].rstrip(" ").endswith(separator):
                break  # Two ditto marks.
            count = width or len(split_cells(text + "".join(rest), separator))
            if sum(whole(each, count) for each in (text, *rest)) > 1:
                raise InputError(
                    f"{file}, line {number}: a quote opens here and closes on line {ahead[len(rest) - 1][0]}, but the "
                    "lines look like rows of their own. If they are, remove the quote; if they are one cell, remove "
                    "its line breaks"
                )
            text += "".join(ahead.popleft()[1] for _ in rest)
        if not width:
            width, tight = len(split_cells(text, separator)), separator in ",;" and f"{separator} " not in text
        yield number, text


def _open_cell(text: str, separator: str) -> str | None:
    """What follows a quote that starts a cell, and is not closed in this text."""
    for found in _cells(text, separator) if '"' in text else ():
        if (found["plain"] or "").startswith('"') and _STILL_INSIDE.fullmatch(text, start := found.start("plain") + 1):
            return text[start:]
    return None


def _rest(ahead: deque[Line], lines: Iterator[Line], separator: str) -> list[str]:
    """The lines up to the next quote, if that ends a cell. They stay in `ahead`."""
    found, size = list[str](), 0
    while size < _LONGEST_CELL:
        if len(found) == len(ahead):
            if (line := next(lines, None)) is None:
                break
            ahead.append(line)
        found.append(text := ahead[len(found)][1])
        if not _STILL_INSIDE.fullmatch(text):
            return found if next(_cells(f'"{text}', separator))["quoted"] is not None else []
        size += len(text)
    return []


def _cells(text: str, separator: str, *, dittos: bool = False) -> Iterator[re.Match[str]]:
    for found in _cell_pattern(separator, dittos).finditer(text):
        yield found
        if not found["end"]:
            return


@cache
def _cell_pattern(separator: str, dittos: bool) -> re.Pattern[str]:
    mark = re.escape(separator)
    space = rf"[^\S{mark}]*+"
    no_ditto = rf"(?!{space}(?:{mark}|\Z))" * dittos
    return re.compile(rf' *+(?:"{no_ditto}(?P<quoted>{_INSIDE})"{space}|(?P<plain>[^{mark}]*+))(?P<end>{mark}|\Z)')


def _content(found: re.Match[str]) -> str:
    return found["plain"].strip() if found["quoted"] is None else found["quoted"].replace('""', '"')
