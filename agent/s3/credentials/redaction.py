"""Takes secrets out of a daemon's output before it reaches a log or an Event."""

import re
from collections.abc import Iterable
from urllib.parse import quote

HIDDEN = "[redacted]"

_SHORT = 16
# Keys that a daemon got from STS never pass through the agent, so they are known by shape.
_BY_SHAPE = re.compile(
    r"\beyJ[\w-]{8,}\.[\w-]+(?:\.[\w-]*)?|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|(?<=://)[^\s/@]+(?=@)"
    r"""|(?<![^\s"'=])[^\s/@:"'=]+:[^\s/@]{1,256}(?=@)"""  # A proxy's user:password, no scheme.
)
_BY_LABEL = re.compile(
    r"((?:security-token|session_?token|secret_?access_?key|WebIdentityToken|\bSignature)"
    r"""["']?\s*[=:>]\s*["']?)[^\s"'&<,]+""",
    re.IGNORECASE,
)


def redact(text: str, secrets: Iterable[str] = ()) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        for form in (secret, quote(secret, safe="")):
            if form not in text:
                continue
            if len(form) >= _SHORT:
                text = text.replace(form, HIDDEN)
            else:  # A key ID such as "data" must not garble every word that holds it.
                text = re.sub(rf"(?<![\w-]){re.escape(form)}(?![\w-])", HIDDEN, text)
    return _BY_LABEL.sub(rf"\1{HIDDEN}", _BY_SHAPE.sub(HIDDEN, text))
