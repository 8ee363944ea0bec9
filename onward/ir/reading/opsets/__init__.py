"""Importers for the ops that other opsets and domains define differently from the IR."""
