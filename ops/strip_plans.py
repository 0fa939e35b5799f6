"""The launches of `kernels.strips`, which explains slabs, lines, parts, strips and steps."""

from .geometry import SECTOR_BYTES, RowGeometry
from .integers import cdiv, next_power_of_2
from .kernels import strips
from .plans import LaunchPlan
from .rows import RowView
from .scheduling import MAX_POLLS, KernelFormula, LaunchBuilder, Launches
from .strip_sizes import sizes_for, slabs_per_batch, word_bytes
from .targets import Target


def schedule(
    formula: KernelFormula, rows: RowView, geometry: RowGeometry, target: Target
) -> Launches | None:
    """Return the launches that read adjoining slabs in strips, or None if strips do not suit them.

    If a slab has several parts, it needs a word of scratch for each row of each part. If the words
    of all slabs do not fit, the slabs are done in several batches.
    """
    if formula.cast or not (sizes := sizes_for(geometry, target)):
        return None
    inner, slab_size = geometry.inner, geometry.slab_size
    slab_count, threads = geometry.rows // inner, sizes.warps * target.warp_size
    entries, per_slab = sizes.entries(inner), sizes.programs_per_slab
    block_parts = max(next_power_of_2(sizes.parts), threads // entries)
    is_folded = sizes.is_narrow or sizes.parts > 1
    arguments = {
        "max_registers": sizes.registers,
        "n_parts": sizes.parts,
        "part_width": sizes.part_width,
        "slab_size": slab_size,
        "max_polls": MAX_POLLS,
        "NARROW": sizes.is_narrow,
        "PEEL": is_folded and slab_size * geometry.element_bytes % SECTOR_BYTES > 0,
        "DIVISOR": sizes.vector,
        "PACKED": target.has_packed_max and geometry.element_bytes == 2 and sizes.vector > 1,
        "BLOCK_P": sizes.positions,
        "LINES": sizes.lines,
        "STEPS": sizes.steps,
        "BLOCK_PARTS": block_parts if sizes.parts > 1 else 0,
    }
    plan = LaunchPlan(entries, sizes.steps, sizes.warps)
    builder = LaunchBuilder(formula, rows, geometry, plan, target)
    if sizes.parts == 1:
        launch = builder.launch(strips.in_strips, slab_count * per_slab, first_slab=0, **arguments)
        return (launch,), 0
    batch_size = cdiv(slab_count, cdiv(slab_count, slabs_per_batch(sizes, geometry)))
    scratch = batch_size * sizes.parts * inner * word_bytes(geometry) // geometry.accumulator_bytes
    launches = []
    for first in range(0, slab_count, batch_size):
        programs = min(batch_size, slab_count - first) * per_slab
        launches.append(builder.clearing(0, scratch))
        launches.append(builder.launch(strips.in_strips, programs, first_slab=first, **arguments))
    return tuple(launches), scratch
