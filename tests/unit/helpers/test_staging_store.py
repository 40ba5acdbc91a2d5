"""What a staged volume concludes from its store's errors."""

from unittest.mock import Mock

import pytest

from agent.helpers.stagedfs.store import Store, StoreError


def test_a_failed_request_does_not_pass_for_a_changed_object():
    """That would make every later write through an open handle fail."""
    store = Store("address", ":s3:bucket", "uploads", "keys")
    store.open = Mock(side_effect=[StoreError("not found", absent=True), StoreError("503")])
    assert store.version("key") == "unknown"
    with pytest.raises(StoreError, match="503"):
        store.version("key")
