"""A run folder and what is in it, apart from the checkpoints."""
