"""Figures from tables. Nothing here prints or writes files."""
