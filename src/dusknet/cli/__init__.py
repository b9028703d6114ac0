"""The command line. It parses the arguments, calls the packages below and prints the results."""
