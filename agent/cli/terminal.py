"""Text for a terminal. Names and messages come from the cluster, so none may steer the terminal."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

import click
from tabulate import tabulate

_NARROWEST_COLUMN = 12
_GAP = 2
_COMMAND = re.compile(r"`[^`]*`")
_GLUE = "\0"  # `printable` leaves none in the text.


def is_wide() -> bool:
    """Whether the command has `-o wide`, with which nothing is wrapped or left out."""
    context = click.get_current_context(silent=True)
    return context is not None and context.params.get("output") == "wide"


def width() -> int:
    """The columns to print in. Without a terminal, as in `kubectl exec` without -t, it is 100."""
    if is_wide():
        return 1 << 20
    return max(60, min(160, shutil.get_terminal_size((100, 24)).columns))


def printable(value: object) -> str:
    text = "-" if value is None or value == "" else str(value)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def _wrapped(text: str, columns: int, **options: Any) -> str:
    """Printable text in lines. What is in backticks is there to be copied, so it stays on one."""
    glued = _COMMAND.sub(lambda command: command[0].replace(" ", _GLUE), text)
    return textwrap.fill(glued, columns, break_on_hyphens=False, **options).replace(_GLUE, " ")


def paragraph(text: str, first: str = "", rest: str | None = None) -> str:
    """Text wrapped to the terminal's width. Commands, paths and names stay whole."""
    indents = {
        "initial_indent": first,
        "subsequent_indent": " " * len(first) if rest is None else rest,
    }
    return _wrapped(printable(text), width(), break_long_words=False, **indents)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], *, wraps: bool = True) -> str:
    """Rows as a table, or empty without rows. The widest columns wrap until it fits."""
    cells = [[printable(cell) for cell in row] for row in rows]
    if not cells:
        return ""
    least = [len(header) + 2 for header in headers]  # tabulate pads each header by two.
    widths = [max(low, *(len(row[i]) for row in cells)) for i, low in enumerate(least)]
    room = width() - _GAP * (len(headers) - 1)
    while wraps and sum(widths) > room and max(widths) > _NARROWEST_COLUMN:
        widths[widths.index(max(widths))] -= 1
    wrapped = [
        [
            cell if len(cell) <= limit else _wrapped(cell, limit, break_long_words="`" not in cell)
            for cell, limit in zip(row, widths, strict=True)
        ]
        for row in cells
    ]
    return tabulate(wrapped, headers, tablefmt="plain", disable_numparse=True)


def a_few(names: Sequence[str]) -> str:
    shown = names if is_wide() else names[:3]
    return ", ".join(shown) + (f" and {len(names) - 3} more" if len(shown) < len(names) else "")


def sections(parts: Iterable[str]) -> str:
    return "\n\n".join(part for part in parts if part)


def explanation(answer: dict[str, Any], details: Iterable[str]) -> str:
    """The page of `explain`. The verdict is one line however long it is, for `head -1`."""
    verdict = answer["verdict"]
    findings = answer["findings"][verdict["state"] == "problem" :]  # The verdict has the first.
    # The drain's own table says all that NodeDraining would.
    rest = (_finding(entry) for entry in findings if entry["reason"] != "NodeDraining")
    return sections((printable(verdict["message"]), *details, *rest, gaps(answer)))


def gaps(answer: dict[str, Any]) -> str:
    return "\n".join(
        paragraph(f"Could not check {gap}", rest="  ") for gap in answer["couldNotCheck"]
    )


def _finding(entry: dict[str, Any]) -> str:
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
