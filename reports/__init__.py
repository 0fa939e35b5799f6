"""Turns tables of results into CSV files, plots and pages.

The harness passes in `tables.Side` and `review.Review` objects. `index` writes the report of a
store, and `comparison_report` that of two sides. Nothing here imports torch or the harness.
"""
