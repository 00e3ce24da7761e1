"""Trace analysis: calls matched across ranks, overlap and waiting. Tables in, tables out."""
