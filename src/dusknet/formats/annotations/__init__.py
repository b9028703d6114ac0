"""Readers of label formats. Each turns its format into the records of base.py, and no more."""
