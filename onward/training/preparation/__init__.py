"""Converts data to what a model's file and metadata ask for. The commands and `fit` both use it."""
