"""Fixtures for unit tests."""

import pytest

from agent.settings.option import options_of
from agent.settings.s3 import VolumeSettings


@pytest.fixture
def no_defaults_from_this_machine(monkeypatch):
    """A developer's HTTPS_PROXY or AWS_ENDPOINT_URL would be every volume's default."""
    for option in options_of(VolumeSettings).values():
        for variable in option.other_env:
            monkeypatch.delenv(variable, raising=False)
