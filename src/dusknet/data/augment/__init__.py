"""Augmentation, in two steps: sampling random parameters, and rendering images from them."""
