"""How much a finding (the report of one bug) matters, and the order in which findings are shown."""

from collections.abc import Iterable

from ...model.faults import FaultClass, Kind, Severity
from ...model.header import Finding

_SILENT_CLASSES = (FaultClass.VALUE, FaultClass.MEMORY)
# These kinds are never critical, since an ordinary input alone does not make a result wrong. They
# also depend on what the compiler does with an undefined value, on other streams or on other calls.
_NOT_SHOWN_BY_INPUT_ALONE = (
    Kind.MASKED_LOAD,
    Kind.FALSE_HINT,
    Kind.STREAM,
    Kind.NONDETERMINISTIC,
    Kind.BATCH_VARIANT,
)


def is_silent(kind: Kind) -> bool:
    """Return whether a fault of this kind gives a wrong result with no error."""
    return kind.fault_class in _SILENT_CLASSES or kind is Kind.WRONG_SHAPE


def severity_of(kind: Kind, on_ordinary_input: bool, is_excused: bool) -> Severity:
    """Return the severity of a fault.

    An ordinary input has no special values, and no rare layout or dtype. `is_excused` means that
    the op did not have to take the input, since neither its spec nor its declarations mention such.
    """
    if is_excused or kind.fault_class is FaultClass.PRECISION:
        return Severity.INFO
    if is_silent(kind):
        is_critical = on_ordinary_input and kind not in _NOT_SHOWN_BY_INPUT_ALONE
        return Severity.CRITICAL if is_critical else Severity.MAJOR
    return Severity.MINOR if kind.fault_class is FaultClass.CONTRACT else Severity.MAJOR


def size_in_words(relative_error: float | None) -> str:
    """Describe an error that is given as a share of the result's RMS."""
    if relative_error is None:
        return ""
    if relative_error >= 10:
        return f"{relative_error:.2g} times the result's RMS"
    if relative_error >= 1e-3:
        return f"{float(f'{100 * relative_error:.2g}'):g}% of the result's RMS"
    return f"{relative_error:.1e} of the result's RMS"


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Return the findings by severity, then silent ones first, then by the size of the error.

    A fault with no size, such as a NaN or a stray write, counts as large.
    """

    def key(finding: Finding) -> tuple[int, bool, float]:
        error = 1.0 if finding.relative_error is None else min(finding.relative_error, 1.0)
        return (finding.severity or Severity.MAJOR).rank, not is_silent(finding.kind), -error

    return sorted(findings, key=key)
