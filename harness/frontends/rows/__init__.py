"""Ops whose tensors all follow one shape of any rank, and which work on the rows of that shape."""
