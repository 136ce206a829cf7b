"""Token shards, the order of windows and the batch of a step."""
