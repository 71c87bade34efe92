"""A diagnosis as the history holds it, reduced to what the report shows."""

import msgspec

from .history.reading import Entry, evidence_of

RECORD_NAME = "diagnose"


class RecordedFault(msgspec.Struct):
    node: str
    op: str
    cause: str
    nodes: list[str]
    local_snr_db: float | None
    accumulated_snr_db: float | None


class RecordedError(msgspec.Struct):
    node: str
    op: str
    local_snr_db: float | None
    accumulated_snr_db: float | None
    nodes: int = 1


class RecordedRemedy(msgspec.Struct):
    nodes: list[str]
    verified: bool
    on_cpu: list[str]


class RecordedDiagnosis(msgspec.Struct):
    faults: list[RecordedFault]
    remedy: RecordedRemedy | None
    unverified: list[str]
    against_cpu: list[RecordedError]
    against_reference: list[RecordedError]


def diagnosis_of(entry: Entry) -> RecordedDiagnosis | None:
    """Return the result in a record of `diagnose`, or None for any other record."""
    return evidence_of(entry, RECORD_NAME, RecordedDiagnosis)
