"""The user's own cases: traced from a program, read from a file, or typed as `--shape`."""
