"""Jobs, ranks and their coordination."""
