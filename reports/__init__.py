"""Turns tables of results into CSV files, plots and pages.

The harness passes in `tables.Side` and `review.Review` objects. `index` writes the report of a
store (a folder of runs), and `comparison_report` that of two sides, each of which is the results of
one device or one run. Nothing here imports torch or the harness.
"""
