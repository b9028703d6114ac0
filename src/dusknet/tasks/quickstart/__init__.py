"""A small Darknet project made from nothing: drawn shapes, and a cfg to learn them."""
