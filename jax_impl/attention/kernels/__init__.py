"""Attention of one block of queries against one block of keys, on one device."""
