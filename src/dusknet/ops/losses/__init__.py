"""The detection losses, which return Darknet's delta. assign.py assigns truths to cells."""
