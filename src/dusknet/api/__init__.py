"""The Python interface, which `import dusknet` exports."""
