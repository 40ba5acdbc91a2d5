"""Wires the S3 driver."""

from agent.app.context import Context, OwnDriver


def start(context: Context) -> OwnDriver | None:
    return None
