"""The typed config: its schema, its sources and its checks."""
