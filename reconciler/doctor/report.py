"""What `doctor` adds to the JSON report."""

from pydantic import BaseModel

from reconciler.core.status import CdiReadiness
from reconciler.output.report import FindingReport, Report, Text


class CdiReport(BaseModel):
    ready: bool | None
    blockers: list[FindingReport]
    unknown_because: Text | None

    @classmethod
    def of(cls, readiness: CdiReadiness) -> "CdiReport":
        blockers = [FindingReport(**finding._asdict()) for finding in readiness.blockers]
        return cls(ready=readiness.is_ready, blockers=blockers, unknown_because=readiness.doubt or None)

    @property
    def summary(self) -> str:
        if self.blockers:
            return "no: " + "; ".join(f"{each.message} ({each.code})" for each in self.blockers)
        return "yes" if self.ready else f"cannot tell: {self.unknown_because}"


class DoctorReport(Report):
    cdi: CdiReport
