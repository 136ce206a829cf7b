"""The `twinring` command: tools that need neither framework."""
