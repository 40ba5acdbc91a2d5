"""Developer tools: the lab, the test runner, the demo and the generators."""
