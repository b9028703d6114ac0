"""The measurements behind docs/benchmarks.md. Run `python -m benchmarks --help`."""
