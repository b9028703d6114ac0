"""The detection losses. Each returns Darknet's delta, which is used as the negative gradient."""
