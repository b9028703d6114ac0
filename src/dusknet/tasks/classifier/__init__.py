"""Classifying images, scoring a classifier, and training one."""
