"""Creating, checking and editing the files of a Darknet project."""
