"""What operators and pods are told of running daemons: metrics, status and findings."""
