"""What `import dusknet` offers."""
