"""Notices a hang or a lost rank, and says who is at fault."""
