"""What `hack/bench` runs. Each part measures on a machine of its own and yields rows."""
