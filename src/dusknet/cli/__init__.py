"""The command line. It parses arguments, calls the rest of dusknet and prints the results."""
