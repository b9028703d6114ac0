"""Metrics for detectors and classifiers, and anchor clustering."""
