"""The front end for real calls: those of a running program, and that of `assert_matches`."""
