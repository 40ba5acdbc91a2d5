"""What the controller says when it cannot reach a store. No request is sent."""

import pytest
from botocore.exceptions import EndpointConnectionError

from agent.controller.folder import ClaimStoreError
from agent.controller.store import Stores
from tests.support.volumes import KEYS, volume


@pytest.mark.parametrize("place", ["", "region=eu-west-1", "endpoint-url=https://store.test"])
def test_a_failure_names_the_region_only_if_that_was_a_guess(monkeypatch, place):
    monkeypatch.setattr("os.environ", {"AWS_EC2_METADATA_DISABLED": "true", "AWS_CONFIG_FILE": ""})
    asked = volume(place, "prefix=a/", secrets=KEYS)
    with pytest.raises(ClaimStoreError) as caught, Stores(None, {}).open(asked, KEYS):
        raise EndpointConnectionError(endpoint_url="https://store.test")
    assert ("mount option region" in str(caught.value)) is (not place)
