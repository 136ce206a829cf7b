"""The device mesh, and the ways to shard weights and optimizer state."""
