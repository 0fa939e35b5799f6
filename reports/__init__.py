"""Tables in; CSV, plots and pages out."""
