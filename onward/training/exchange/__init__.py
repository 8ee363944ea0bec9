"""How gradients travel between ranks."""
