"""What is printed: the lines that scripts parse, and the progress of training."""
