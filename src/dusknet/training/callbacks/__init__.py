"""The observers of training: progress, logs and the chart."""
