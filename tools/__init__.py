"""Development tools: the environments, the demo, the lab and the test suite."""
