"""Proof that the two trainers compute the same run."""
