"""Finding what is wrong with a project. Only network.py imports torch, in a process of its own."""
