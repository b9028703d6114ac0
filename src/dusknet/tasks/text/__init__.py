"""Recurrent networks that predict the next symbol of a text."""
