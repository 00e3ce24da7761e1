"""Checking a machine before anything is measured on it."""
