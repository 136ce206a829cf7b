"""Context-parallel attention: kernels, transports and the ring."""
