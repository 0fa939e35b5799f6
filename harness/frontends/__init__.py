"""The front ends, each of which turns one way of describing an op into a spec with signatures.

`builtin` has the ops that `ops` ships, `user` has `harness.Op`, and `aten` has the catalogue.
`rows` holds what the first two share: ops that take tensors of any rank.
"""
