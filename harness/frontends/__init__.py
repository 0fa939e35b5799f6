"""The front ends, each of which turns one way of describing an op into a spec with signatures.

A spec holds an op's reference and how to judge it. A signature describes a family of its calls.
`builtin` has the ops that `ops` ships, `user` has `harness.Op`, and `aten` has aten's operators.
`rows` holds what the first two share: ops that take tensors of any rank.
"""
