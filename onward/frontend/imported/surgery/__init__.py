"""Changes to a file's graph: cutting, new heads, LoRA, freezing and tying."""
