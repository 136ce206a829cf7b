"""What a framework must do for the loop, and what both frameworks share in doing it."""
