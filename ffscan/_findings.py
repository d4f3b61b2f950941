"""What a scanner has found wrong. The runner counts findings, and leaves their wording to this."""

import attrs


@attrs.frozen(kw_only=True)
class Finding:
    """Something that is wrong with the data."""

    kind: str
    """The scanner's own name for this sort of problem."""
    partition: int
    execution_id: str | None = None
    """The id of the record concerned, if there is one."""
    key: str
    """Where the problem lies."""
    detail: str = ""
    repaired: bool = False
    """A finding that is not repaired keeps its report from being clean."""


def about_finding(finding: Finding) -> str:
    parts = (f"{finding.kind}:", finding.execution_id, finding.key, finding.detail)
    return " ".join(str(part) for part in parts if part)
