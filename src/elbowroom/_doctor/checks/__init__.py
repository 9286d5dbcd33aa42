"""From facts to findings. Nothing here does any I/O."""

from elbowroom._doctor.checks import device_tests, enable, gpus, host, software
from elbowroom._doctor.facts import Facts
from elbowroom._doctor.findings import Finding


def judge(facts: Facts) -> list[Finding]:
    """Return the findings: first those about the machine, and then each GPU's."""
    found = [
        finding
        for subject in (software, *(host, enable) * facts.can_govern, gpus, device_tests)
        for finding in subject.check(facts)
    ]
    return sorted(found, key=lambda finding: -1 if finding.gpu is None else finding.gpu)
