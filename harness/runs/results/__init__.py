"""Stored runs: their records, their folders, and the tables that reports are made from."""
