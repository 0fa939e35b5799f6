"""Compiling with no GPU: an implementation's launches are recorded, and each distinct one built."""
