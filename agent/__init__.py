"""A node agent for Kubernetes storage. Helper processes import this package, so keep it light."""

import sys

__version__ = "0.3.0"


class _ReleasedPaths:
    """The last finder that Python asks, for a module that has moved since a release."""

    @staticmethod
    def find_spec(name: str, *_: object) -> object:
        if not name.startswith("agent."):
            return None
        from agent._released import find_moved

        return find_moved(name)


sys.meta_path.append(_ReleasedPaths)  # type: ignore[arg-type]
