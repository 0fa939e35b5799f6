"""What a run knows of the program whose calls it judged. See docs/reference/real-calls.md."""

import msgspec


class Margin(msgspec.Struct, frozen=True):
    """A call that passed, with how near it came to its bound (the largest allowed error)."""

    op: str
    error_ratio: float  # the worst error as a share of the bound
    module: str  # the name of the `nn.Module` that made the call
    step: int  # the step of the program in which it was made
    phase: str  # "forward", "backward" or "optimizer"
    case_id: str


class Program(msgspec.Struct, frozen=True, kw_only=True):
    """A program that was run under `harness check`, and how much of it was judged.

    A signature is here an op with the shapes, strides, dtypes and options of one call.
    """

    command: tuple[str, ...]
    status: int  # its own exit status, which is minus the signal's number if one ended it
    steps: int = 1
    calls: int = 0  # the calls that compute something; a view or an allocation is not counted
    signatures: int = 0
    judged_calls: int = 0
    judged_in_part: int = 0  # those of them that were too large to judge whole
    judged_signatures: int = 0
    covered_calls: int = 0  # the calls that share their signature with a judged call
    not_judged: dict[str, dict[str, int]] = {}  # the other calls, by their reason and their op
    launches: int = 0  # of Triton kernels that have no reference
    watched_launches: int = 0  # those of them whose input was finite, and that were watched for NaN
    guarded_launches: int = 0  # those of them that ran between guard bands
    least_margin: tuple[Margin, ...] = ()  # the passing calls that came nearest to their bounds
    switch_off: tuple[str, ...] = ()  # the faulty ops, as the kernel library under test names them
    switch_off_code: str = ""  # the line of Python that leaves them out, if the library has one
    doubts: tuple[str, ...] = ()  # why the run cannot be a pass, even if no call was wrong
    budget_s: float = 0.0  # the time that capturing may add
    capture_s: float = 0.0  # what capturing added to the process in which it took longest
    disk_bytes: int = 0  # the most that the captured tensors may take
    tensors: str = ""  # the folder of the captured tensors
    tensor_bytes: int = 0
