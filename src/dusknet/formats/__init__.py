"""Darknet's files, read and written. Nothing here imports torch."""
