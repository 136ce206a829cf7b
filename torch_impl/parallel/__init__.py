"""Process groups, and the ways to shard weights and optimizer state."""
