"""The `dusknet check` command. Only network.py imports torch, and it runs as a subprocess."""
