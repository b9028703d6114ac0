"""The optimisation passes. They match primitives, never layers."""
