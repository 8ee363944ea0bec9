"""Decoder-only language models: their inputs, their loss on packed rows, and generation."""
