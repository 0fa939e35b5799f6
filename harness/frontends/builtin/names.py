"""The names by which aten and cases files know the built-in ops. This module needs no torch.

A cases file is a table of calls that the user passes, with one call in each row.
"""

# For each overload of aten, the built-in op that does its work.
BY_OVERLOAD = {
    "aten::_log_softmax": "log_softmax",
    "aten::_log_softmax_backward_data": "log_softmax_backward",
    "aten::logsumexp": "logsumexp",
    "aten::_safe_softmax": "safe_softmax",
    "aten::prod": "prod",
    "aten::prod.dim_int": "prod_dim",
    "aten::exponential_": "exponential_",
}
# Other names that a cases file may use: aten's, and those in FlagGems' files of shapes.
OTHER_NAMES = {
    "log_softmax_backward_data": "log_softmax_backward",
    "prod_dim_int": "prod_dim",
    "exponential": "exponential_",
}
# These overloads call a built-in op's overload, so `harness trace` looks inside them.
CALLERS = ("aten::multinomial", "aten::multinomial.out")
# The columns of a cases file that hold the built-in ops' own arguments.
ARGUMENT_COLUMNS = ("keepdim", "half_to_float", "out_dtype", "input_dtype", "lambd")
COLUMN_ALIASES = {"lambda": "lambd"}
