"""Reads and writes CUDA_VISIBLE_DEVICES."""

from collections.abc import Mapping, Sequence

from elbowroom._base.errors import UserError

_VISIBLE, _ORDER, _BY_BUS = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PCI_BUS_ID"


def visible_uuids(cuda_order: Sequence[str], variable: str | None) -> list[str]:
    """Return the UUIDs that CUDA_VISIBLE_DEVICES leaves. Like CUDA, stop at an entry that names no GPU."""
    if variable is None:
        return list(cuda_order)
    uuids: list[str] = []
    for entry in map(str.strip, variable.split(",")):
        if entry.startswith("MIG-"):
            raise UserError(
                "CUDA_VISIBLE_DEVICES names a MIG instance, which Elbowroom cannot govern; run without it"
            )
        if entry.isascii() and entry.isdigit() and len(entry) < 9:
            found = list(cuda_order[int(entry) : int(entry) + 1])
        else:
            found = [uuid for uuid in cuda_order if entry.startswith("GPU-") and uuid.startswith(entry)]
        if len(found) != 1 or found[0] in uuids:
            break
        uuids += found
    return uuids


def showing(
    gpus: Sequence[str],
    environ: Mapping[str, str],
    bus_order: Sequence[str],
    fastest_first: Sequence[str],
    *,
    may_reorder: bool,
) -> dict[str, str]:
    """Return the variables to change so that CUDA sees just those GPUs: none, if it does already.

    Programs pass the numbers to NVML, which counts by PCI address. So where CUDA would count otherwise,
    it is told to do the same, if `may_reorder`.
    """
    variable = environ.get(_VISIBLE)
    if not gpus:
        return {} if variable == "-1" else {_VISIBLE: ""}
    order = bus_order if environ.get(_ORDER) == _BY_BUS else fastest_first
    if "MIG-" not in (variable or "") and visible_uuids(order, variable) == list(gpus):
        return {}
    if set(bus_order) != set(fastest_first) or not set(gpus) <= set(order):
        return {_VISIBLE: ",".join(gpus)}  # with a GPU lost or split by MIG, no number is sure
    own, by_bus = (",".join(str(each.index(uuid)) for uuid in gpus) for each in (order, bus_order))
    return {_VISIBLE: by_bus, _ORDER: _BY_BUS} if may_reorder and own != by_bus else {_VISIBLE: own}
