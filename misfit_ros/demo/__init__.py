"""Clients that drive a node in another process: the demo, the topic benchmark and their shared test harness."""
