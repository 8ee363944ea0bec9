"""Fits data to a model as its file and its metadata ask, for the commands and for `fit` alike."""
