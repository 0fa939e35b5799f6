"""The tracer, which logs a program's calls or captures a sample of them with their tensors.

It judges nothing. The program's process may have a faulty library in place of aten, and it may
crash, so clean processes judge the stored inputs and results once it has ended. For the same reason
it handles tensors as plain bytes, with numpy, and not with ops that a library could have replaced.

A traced program imports this as a top-level package, and needs only torch and numpy for it.
"""
