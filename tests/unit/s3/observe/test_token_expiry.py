"""When a pod is told that its volume's token will not be renewed in time."""

import base64
import json
from datetime import UTC, datetime

import pytest

from agent.report.events import PodRef
from agent.s3.credentials import Credentials
from agent.s3.observe.token_expiry import TokenUse, expiring_tokens

NOW = datetime(2030, 1, 1, 12, tzinfo=UTC).timestamp()


def warnings(left, graces, life=3600):
    """The token has `left` seconds. Each pod has that much grace left, or is not Terminating."""
    claims = base64.urlsafe_b64encode(json.dumps({"iat": NOW + left - life}).encode())
    tokens = Credentials("pod/team/app", {}, (f"a.{claims.decode().rstrip('=')}.c",), NOW + left)
    pods = [{"metadata": {"uid": str(number)}} for number in range(len(graces))]
    for pod, grace in zip(pods, graces, strict=True):
        if grace is not None:
            end = datetime.fromtimestamp(NOW + grace, UTC)
            pod["metadata"]["deletionTimestamp"] = f"{end:%Y-%m-%dT%H:%M:%SZ}"
    use = TokenUse("data", tokens, [PodRef("team", "pod", str(n)) for n in range(len(graces))])
    return list(expiring_tokens([use], pods, NOW))


@pytest.mark.parametrize(
    ("left", "graces", "life", "warned"),
    [
        pytest.param(590, [1800], 600, [0], id="terminating-beyond-its-token"),
        pytest.param(-5, [1000], 600, [0], id="still-said-after-the-expiry"),
        pytest.param(100, [30], 3600, [], id="ends-before-its-token"),
        pytest.param(901, [7200], 3600, [], id="too-early-to-say"),
        pytest.param(590, [1800, None], 600, [], id="another-pod-renews-it"),
        pytest.param(590, [30, 1800], 600, [1], id="only-the-pod-that-outlives-it"),
        pytest.param(20, [None], 600, [], id="a-short-tokens-renewal-is-on-its-way"),
        pytest.param(0, [None], 600, [0], id="a-short-token-ran-out"),
        pytest.param(620, [None], 3600, [], id="the-renewal-is-on-its-way"),
        pytest.param(560, [None, 1800], 3600, [0, 1], id="the-renewal-is-overdue"),
    ],
)
def test_who_is_warned(left, graces, life, warned):
    assert [int(finding.pod.uid) for finding in warnings(left, graces, life)] == warned


def test_the_warning_gives_the_volume_and_both_times():
    [finding] = warnings(600, [1800], 600)
    assert finding.reason == "TokenExpiring"
    assert "data expires at 12:10:00 UTC; the pod may run until 12:30:00 UTC" in finding.message
    assert "data expired at 11:59:00" in warnings(-60, [None])[0].message


@pytest.mark.parametrize(
    ("token", "expires", "count"), [("x", 0, 0), ("x", NOW + 9, 0), ("a.b.c", NOW, 1)]
)
def test_a_token_that_does_not_give_its_life_is_judged_by_its_expiry(token, expires, count):
    use = TokenUse("data", Credentials("pod/team/app", {}, (token,), expires), [None])
    assert len(list(expiring_tokens([use], [], NOW))) == count
