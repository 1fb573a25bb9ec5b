"""What is on disk, what this machine has, and downloads."""
