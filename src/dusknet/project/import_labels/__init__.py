"""Turning annotations of any format into each image's boxes. importer.py has the steps."""
