"""Tracing a network into a graph, optimising that graph, and exporting it."""
