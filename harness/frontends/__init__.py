"""The front ends, each of which turns one way of describing an op into a spec with signatures.

builtin    the ops that `ops` ships
user       `harness.Op`
rows       what those two share for ops that take tensors of any rank
aten       aten's operators
problems   the problems of benchmarks such as KernelBench
tracer     the code that runs inside a user's program, and stores a sample of its calls
captured   those stored calls, and the call of `assert_matches`
"""
