"""What a latency record says of the GPU kernels that a call launched, and of what limits them."""

import math

import msgspec

from .faults import TextEnum


class SpeedLimit(TextEnum):
    """What keeps a call from being faster. docs/reference/timing.md gives the rule for each."""

    MEMORY = "memory"
    ARITHMETIC = "arithmetic"
    LAUNCH_OVERHEAD = "launch overhead"
    TOO_FEW_PROGRAMS = "too few programs"


class CompiledCode(msgspec.Struct, frozen=True, omit_defaults=True):
    """What Triton knows of one of its compiled kernels.

    Attributes:
        constants: Its constexpr arguments, `num_warps` and `num_stages`, as text.
        autotune_config: The config that its autotuner chose, if it has a choice.
        spill_bytes: The local memory of a thread, where registers that do not fit go.
        instructions: The length of its PTX. This and the remaining fields are for NVIDIA only.
        load_bytes, store_bytes: How much one thread moves at once in most of its global accesses.
        uses: The kinds of instruction in it that matter most for speed, such as "tensor cores".
    """

    constants: dict[str, str] = {}
    autotune_config: str = ""
    spill_bytes: int | None = None
    instructions: int | None = None
    load_bytes: int | None = None
    store_bytes: int | None = None
    uses: tuple[str, ...] = ()


class LaunchedKernel(msgspec.Struct, frozen=True, omit_defaults=True):
    """All the launches in one call that have the same kernel and grid. A copy counts as a kernel.

    A field is empty if the device's tools do not give it.

    Attributes:
        time_us: The time of these launches together, by the profiler.
        share: That time as a share of all the kernels' time.
        threads: The threads of one program.
        registers: The registers of one thread.
        shared_bytes: The shared memory of one program.
        occupancy: The share of an SM's threads that can run, given its registers and shared memory.
        triton: Its compiled code, if it is a Triton kernel.
    """

    name: str
    launches: int = 1
    time_us: float | None = None
    share: float | None = None
    grid: tuple[int, ...] = ()
    threads: int | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    occupancy: float | None = None
    triton: CompiledCode | None = None

    @property
    def programs(self) -> int | None:
        return math.prod(self.grid) if self.grid else None
