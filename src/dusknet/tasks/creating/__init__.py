"""Making a project from a folder of labelled images."""
