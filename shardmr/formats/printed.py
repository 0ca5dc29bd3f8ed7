"""The cells that `shardmr tsv` prints, and the way back from them."""

import re
from contextlib import suppress

from shardmr.formats.names import raw

_SHORT = {"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"}
_ESCAPES = str.maketrans(
    {chr(n): f"\\x{n:02x}" for n in range(32)}
    | {chr(n): repr(chr(n).encode())[2:-1] for n in (*range(128, 160), *range(0x202A, 0x202F))}
    | _SHORT
)
_UNESCAPES = {escape.encode(): character.encode() for character, escape in _SHORT.items()}
_ESCAPE = r"\\[\\tnr]|\\x[0189a-f][0-9a-f]|\\x22"
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def to_tsv(cell: bytes) -> bytes:
    escaped = cell.decode("utf-8-sig", "surrogateescape").translate(_ESCAPES)
    if escaped.startswith('"') and '""' in escaped[1:]:  # it could pass for a quoted cell
        escaped = "\\x22" + escaped[1:]
    return raw(escaped).decode(errors="backslashreplace").encode()


def may_be_tsv(line: str) -> bool:
    """Whether every backslash in a line starts one of our escapes."""
    return "\\" not in line or "\\" not in re.sub(_ESCAPE, "", line)


def from_tsv(cell: str) -> str | bytes:
    if "\\" not in cell:
        return cell
    data = re.sub(_ESCAPE.encode(), lambda found: _UNESCAPES.get(found[0]) or bytes([int(found[0][2:], 16)]), raw(cell))
    with suppress(UnicodeError):
        return data.decode()
    return data


def to_csv(cell: bytes) -> str:
    """A cell that a spreadsheet would run gets a ' in front. So does one that already looks like that."""
    text = cell.decode("utf-8-sig", "backslashreplace")
    return f"'{text}" if _is_formula(text.lstrip("'")) else text


def from_csv(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _is_formula(cell.lstrip("'")) else cell


def _is_formula(cell: str) -> bool:
    starts_one = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return starts_one and not _NUMBER.fullmatch(cell)
