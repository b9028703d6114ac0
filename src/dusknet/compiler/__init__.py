"""Turning a network into the fastest thing that gives the same outputs."""
