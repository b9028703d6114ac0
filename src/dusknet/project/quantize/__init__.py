"""Turning a trained network into an int8 one, from a sample of the images that it will see."""
