"""What one cell of a table says: a number, a name, or that its value is missing."""

import math
import re
import unicodedata

from graphkiln.runtime.errors import UNDECODED, InputError

# How spreadsheets, R, pandas, SAS and people write a value that is missing.
_MISSING = re.compile(
    r"|[?.\N{EN DASH}\N{EM DASH}\N{MINUS SIGN}]|-+|[+-]?nan|n/?a|n\.a\.|<na>|\\n|null"
    r"|#(n/a|na|div/0!|value!|num!|ref!|name\?|null!|spill!|calc!|#+)",
    re.IGNORECASE,
)
# Numbers whose commas, or whose points, may stand between thousands.
COMMA_GROUPS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
POINT_GROUPS = re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?")
AMBIGUOUS = "where the mark may be decimal or stand between thousands; write numbers with a decimal point alone"
_SIGNS = str.maketrans({"\N{MINUS SIGN}": "-", "\N{INFINITY}": "inf", ",": "."})


def is_missing(cell: object) -> bool:
    """Whether the cell marks a missing value. "Na" does not, since it is sodium."""
    return cell is None or (str(cell).strip() != "Na" and bool(_MISSING.fullmatch(str(cell).strip())))


def canonical(name: str) -> str:
    """One spelling for the ways in which Unicode can write the same text, such as é and e with an accent after it."""
    return unicodedata.normalize("NFC", name)


def require_decoded(what: str, text: str) -> None:
    """Refuse a ditto mark or an undecodable byte in text that decides an answer. It could make two names one."""
    if text == '"':
        raise InputError(f"{what} is a ditto mark; write out what it stands for")
    if UNDECODED in text:
        start = max(0, text.index(UNDECODED) - 30)
        raise InputError(f"{what} {text[start : start + 60]!r} cannot be read")


def number(cell: str, decimal_comma: bool = False) -> float | None:
    """The cell's number, or None. A cell such as 1,234 gives None, unless its mark is the file's decimal mark."""
    if "_" in cell or is_ambiguous(cell, decimal_comma):
        return None
    try:
        return float(cell.translate(_SIGNS))
    except ValueError:
        return None


def is_ambiguous(cell: str, decimal_comma: bool) -> bool:
    return bool((POINT_GROUPS if decimal_comma else COMMA_GROUPS).fullmatch(cell))


def real_cell(cell: object, column: str, decimal_comma: bool = False) -> float:
    """One cell of a named column; NaN if its value is missing."""
    if type(cell) is float and not math.isinf(cell):
        return cell
    text = str(cell).strip()
    if is_missing(cell) or text.lower() in ("none", "na"):
        return math.nan
    if text.count(",") + text.count(".") > 1:  # Only one reading is left.
        groups = "," if COMMA_GROUPS.fullmatch(text) else "." if POINT_GROUPS.fullmatch(text) else ""
        value = number(text.replace(groups, ""))
    elif is_ambiguous(text, decimal_comma):
        raise InputError(f"{column} is {text!r}, {AMBIGUOUS}")
    else:
        value = number(text, decimal_comma)
    if value is None or not math.isfinite(value):
        raise InputError(f"{column} is {text[:40]!r}, not a finite number; correct it, or leave it empty")
    return value
