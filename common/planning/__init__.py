"""Estimates of memory, traffic and time for a config on a kind of card, and the layouts that fit."""
