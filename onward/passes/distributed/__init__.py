"""Passes for steps that run on several ranks."""
