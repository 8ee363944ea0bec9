"""Importers for the ops that other opsets and domains spell differently from the IR."""
