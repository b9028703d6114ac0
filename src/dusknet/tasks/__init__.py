"""Whole jobs, put together from the parts below. Nothing here prints."""
