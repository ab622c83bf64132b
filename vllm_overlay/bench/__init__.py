"""Benchmarks, and the processes that stand in for a server's ranks."""
