"""What the commands do with their options. This package is internal."""
