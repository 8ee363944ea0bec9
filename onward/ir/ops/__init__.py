"""Onward's own ops, and formulas that readers, rules and lowerings share."""
