"""Wires the gate."""

from agent.app.context import Context, OwnDriver


def start(context: Context, own: OwnDriver | None) -> None:
    pass
