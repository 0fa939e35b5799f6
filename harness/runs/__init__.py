"""The work on many cases: planning, executing and explaining them, and comparing stored runs."""
