"""Run directories, checkpoints and results on disk."""
