"""Traces of a window of steps, and where their time went."""
