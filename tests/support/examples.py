"""The manifests in daemonset/examples, pointed at the lab."""

import yaml

from hack.lab import images
from hack.paths import REPO


def example(name, bucket, endpoint, *, keys=None, driver="s3.csi-node-agent", rename=""):
    """The objects in volume-NAME.yaml, with only what a user would have to edit changed."""
    text = (REPO / f"daemonset/examples/volume-{name}.yaml").read_text()
    if "endpoint-url" not in text:
        text = text.replace("mountOptions:\n", "mountOptions:\n    - endpoint-url ENDPOINT\n")
        text = text.replace("ENDPOINT\n", "https://s3.example.com\n    - force-path-style\n")
    edits = {
        "example-bucket": bucket,
        "https://s3.example.com": endpoint,
        "busybox:1.37": str(images.busybox()),
        "s3.csi-node-agent": driver,
        f"s3-{name}": rename or f"s3-{name}",
    }
    if keys:
        edits |= {"EXAMPLE-KEY-ID": keys.key_id, "EXAMPLE-ACCESS-KEY": repr(keys.access_key)}
    for placeholder, value in edits.items():
        text = text.replace(placeholder, value)
    return list(yaml.safe_load_all(text))
