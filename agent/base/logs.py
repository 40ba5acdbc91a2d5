"""Logs are fixed messages with fields, so that users' text never shapes a line."""

import json
import logging
import re
import sys
from datetime import UTC, datetime

_BARE = re.compile(r"[\w./:@+-]+", re.ASCII)


class Log:
    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)

    def debug(self, message: str, /, **fields: object) -> None:
        self._logger.debug(message, extra={"fields": fields})

    def info(self, message: str, /, **fields: object) -> None:
        self._logger.info(message, extra={"fields": fields})

    def warning(self, message: str, /, **fields: object) -> None:
        self._logger.warning(message, extra={"fields": fields})

    def error(self, message: str, /, **fields: object) -> None:
        self._logger.error(message, extra={"fields": fields})

    def exception(self, message: str, /, **fields: object) -> None:
        self._logger.exception(message, extra={"fields": fields})


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            head = {"time": time, "level": record.levelname.lower(), "msg": record.getMessage()}
            return json.dumps(head | fields, default=str)
        pairs = (f"{key}={_quoted(str(value))}" for key, value in fields.items())
        return " ".join((time, record.levelname, record.getMessage(), *pairs))


def _quoted(text: str) -> str:
    return text if _BARE.fullmatch(text) else json.dumps(text)


def configure(level: str, *, as_json: bool) -> None:
    """Send logs to stderr.

    Libraries stay at ERROR whatever the level: their debug output can hold tokens.
    """
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter(as_json))
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    logging.getLogger("agent").setLevel(level.upper())
