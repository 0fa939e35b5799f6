"""The one package that imports Triton, and so the one to look at when Triton changes."""
