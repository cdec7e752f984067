"""Containers on unboxed integers."""
