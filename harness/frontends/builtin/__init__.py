"""The built-in ops, which `ops` implements. Each has an analytic oracle and a table of cases."""
