"""The detection losses, each of which returns Darknet's delta."""
