"""A run on disk: its folder, lock, record, checkpoints, export and logs."""
