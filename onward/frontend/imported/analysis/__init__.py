"""What is worked out about a file's graph before it sees data."""
