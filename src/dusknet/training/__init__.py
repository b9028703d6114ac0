"""One training step (`trainer`), and the loop around it that every task uses (`loop`)."""
