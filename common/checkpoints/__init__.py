"""The envelope around a backend's checkpoint files, and readers for every stored form."""
