"""Worker processes: all of a user's code runs in one, so that its death costs one case."""
