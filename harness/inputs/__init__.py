"""The input model, which every op shares.

A `Signature` says which calls an op takes, and a `Case` is one of those calls. The generator makes
the cases of any signature, and the shrinker makes any case simpler. A front end only has to turn
its own description of an op into signatures, so an improvement here reaches every op.
"""
