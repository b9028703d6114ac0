"""The evaluation report: one HTML file with inline charts and pictures, and no scripts."""
