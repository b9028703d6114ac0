"""Augmentation. Its parameters are sampled on the host, and its images are rendered from them."""
