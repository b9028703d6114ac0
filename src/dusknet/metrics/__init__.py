"""Scores of a detector, and of its anchors."""
