"""The optimisation passes. They match operations in the graph, never layer classes."""
