"""Passes that fuse several ops into one."""
