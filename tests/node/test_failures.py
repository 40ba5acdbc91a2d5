"""The last error of a publish is a finding on its pod for as long as it holds."""

from hack.lab.bare_node import refusal


def test_it_follows_the_last_error_and_goes_with_a_success_or_an_unpublish(node):
    node.start()
    mended, abandoned = node.pod(None, "first-typo"), node.pod(None, "typo", volume="other")
    flags = mended.request.volume_capability.mount.mount_flags
    refusal(abandoned.publish)
    refusal(mended.publish)
    flags.remove("first-typo")
    flags.append("second-typo")
    refusal(mended.publish)
    said = {f["pod"]["name"]: f["evidence"] for f in node.findings("PublishFailed")}
    assert said.keys() == {mended.name, abandoned.name}
    assert "second-typo" in said[mended.name]

    flags.remove("second-typo")
    mended.publish()
    abandoned.unpublish()
    assert node.findings("PublishFailed") == []
