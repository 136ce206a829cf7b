"""A stored model for lm-evaluation-harness: the harness asks in one process, and the ranks of a mesh answer."""
