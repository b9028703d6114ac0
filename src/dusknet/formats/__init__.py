"""Readers and writers for Darknet's files and dusknet's own. No module here imports torch."""
