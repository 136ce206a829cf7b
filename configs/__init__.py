"""Presets and Slurm scripts, shipped as package data."""
