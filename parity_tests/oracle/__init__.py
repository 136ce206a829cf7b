"""The third party. It imports nothing from `common` or from either backend, so it shares none of their mistakes."""
