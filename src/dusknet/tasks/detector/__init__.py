"""Finding boxes, scoring them, and learning to."""
