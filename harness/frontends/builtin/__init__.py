"""The row family: the seven ops that `ops` ships, with their analytic bounds and their cases."""
