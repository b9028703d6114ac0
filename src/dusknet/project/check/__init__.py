"""`dusknet check`. Only network.py imports torch, and it runs in a process of its own."""
