"""The callbacks that report on training: progress output, metrics logs and the chart."""
