"""The built-in ops, which `ops` implements. Each has an error formula and hand-picked cases."""
