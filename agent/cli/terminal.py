"""Text for a terminal. Names and messages come from the cluster, so none may steer the terminal."""

import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

_NARROWEST_COLUMN = 12
_GAP = 2


def width() -> int:
    """The columns to print in. Without a terminal, as in `kubectl exec` without -t, it is 100."""
    return max(60, min(160, shutil.get_terminal_size((100, 24)).columns))


def printable(value: object) -> str:
    text = "-" if value is None or value == "" else str(value)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def paragraph(text: str, first: str = "", rest: str | None = None) -> str:
    """Text wrapped to the terminal's width.

    Long words, such as paths and object names, stay whole so that they can be copied.
    """
    return textwrap.fill(
        printable(text),
        width(),
        initial_indent=first,
        subsequent_indent=" " * len(first) if rest is None else rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Rows as a table, or empty without rows. The widest columns wrap until it fits."""
    cells = [[printable(cell) for cell in row] for row in rows]
    if not cells:
        return ""
    least = [len(header) + 2 for header in headers]  # tabulate pads each header by two.
    widths = [max(low, *(len(row[i]) for row in cells)) for i, low in enumerate(least)]
    room = width() - _GAP * (len(headers) - 1)
    while sum(widths) > room and max(widths) > _NARROWEST_COLUMN:
        widths[widths.index(max(widths))] -= 1
    wrapped = [
        ["\n".join(textwrap.wrap(cell, limit)) for cell, limit in zip(row, widths, strict=True)]
        for row in cells
    ]
    return tabulate(wrapped, headers, tablefmt="plain", disable_numparse=True)


def sections(parts: Iterable[str]) -> str:
    return "\n\n".join(part for part in parts if part)


def finding(entry: dict[str, Any]) -> str:
    pod = entry["pod"]
    about = [entry["subject"]]
    if pod and (name := f"{pod['namespace']}/{pod['name']}") != entry["subject"]:
        about.append(f"pod {name}")
    level = "Warning" if entry["warning"] else "Note"
    lines = [
        paragraph(f"{level} {entry['reason']}: {', '.join(about)}", rest="    "),
        paragraph(entry["evidence"], "  "),
    ]
    if entry["next_step"]:
        lines.append(paragraph(entry["next_step"], "  Next: "))
    return "\n".join(lines)
