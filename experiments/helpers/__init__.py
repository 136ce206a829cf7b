"""What the commands in the folder above share."""
