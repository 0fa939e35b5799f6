"""Turning failing cases into findings, each with a small input, a line and a repro script."""
