"""Taking snapshots of a run, writing them as checkpoints, and resuming from those."""
