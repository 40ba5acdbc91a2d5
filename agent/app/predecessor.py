"""Wires the care of what the AWS driver has left, on a node where the agent has its name."""

from agent.app.context import Context, OwnDriver
from agent.s3.model import AWS_DRIVER
from agent.s3.replace.aws_driver import AwsDriver


def start(context: Context, own: OwnDriver | None) -> None:
    if not own or own.name != AWS_DRIVER:
        return
    pods = context.cluster.pods
    predecessor = AwsDriver(context.settings.node.kubelet_dir, pods.items, own.problem)
    pods.subscribe(predecessor.loop.wake)
    own.subscribe(predecessor.loop.wake)
    context.status["previousDriver"] = predecessor.remains
    context.run_loop(predecessor.loop)
