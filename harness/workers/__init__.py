"""Worker processes. All of a user's code runs in one, so that a crash costs only one case."""
