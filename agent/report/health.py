"""Named checks behind a health route. Every check answers from memory."""

from collections.abc import Callable

STARTING = "starting"
"""What a check says until its first result. It is not ready, but nothing has failed."""

Check = Callable[[], str | None]
"""Returns what is wrong, or None."""


class Checks:
    def __init__(self) -> None:
        self._checks: dict[str, Check] = {}

    def add(self, name: str, check: Check) -> None:
        self._checks = self._checks | {name: check}

    def results(self) -> dict[str, str | None]:
        return {name: check() for name, check in self._checks.items()}

    def render(self, *, verbose: bool) -> tuple[bool, str]:
        """Whether all pass, and the body. Like the API server's, a failure always lists them."""
        results = self.results()
        passed = not any(results.values())
        if passed and not verbose:
            return True, "ok\n"
        lines = (
            f"[-]{name} failed: {problem}" if problem else f"[+]{name} ok"
            for name, problem in results.items()
        )
        return passed, "\n".join((*lines, "ok" if passed else "failed", ""))
