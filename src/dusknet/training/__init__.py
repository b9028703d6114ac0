"""One step, and the one loop around it that every task uses."""
