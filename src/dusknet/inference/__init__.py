"""Running a compiled network on tensors, images and video."""
