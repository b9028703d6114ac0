"""Data sets and the training loader, which turns image files into batches on the device."""
