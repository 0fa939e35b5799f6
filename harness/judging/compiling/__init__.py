"""Compiling with no card: record an implementation's launches, then build each distinct one."""
