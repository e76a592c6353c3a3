"""What NVIDIA's driver says of itself and its GPUs. Any one question may be unsupported, and NVML may be absent."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nanochat.doctor.facts import Card

Ask = Callable[..., Any]
NVLINK, LINKED = 2, 0  # NVML_P2P_CAPS_INDEX_NVLINK, NVML_P2P_STATUS_OK
UNCORRECTED, SINCE_LOADING = 1, 0  # NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC
# Reaching the power cap is not among these: every healthy GPU does under load.
SLOWDOWNS = {0x20 | 0x40: "it is too hot", 0x80: "its power supply is braking it", 0x08: "its hardware slows it down"}


@contextmanager
def nvml() -> Iterator[Ask]:
    """Yields `ask(function, *arguments)`, which answers None for whatever fails."""

    def ask(function: str, *arguments: Any) -> Any:
        with suppress(Exception):
            import pynvml

            return getattr(pynvml, f"nvml{function}")(*arguments)
        return None

    ask("Init")
    try:
        yield ask
    finally:
        ask("Shutdown")


def read_driver() -> tuple[str | None, str | None, int]:
    """Its version, the newest CUDA that it runs, and how many GPUs it has."""
    with nvml() as ask:
        cuda = ask("SystemGetCudaDriverVersion")  # 12080 is 12.8
        cuda = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
        return ask("SystemGetDriverVersion"), cuda, ask("DeviceGetCount") or 0


def read_card(uuid: str, pci_address: str | None) -> Card | None:
    """By torch's UUID for it, or else its address. Never by number: NVML ignores CUDA_VISIBLE_DEVICES."""
    with nvml() as ask:
        handle = ask("DeviceGetHandleByUUID", "GPU-" + uuid.removeprefix("GPU-"))
        if handle is None and pci_address:  # a MIG slice has a UUID of its own, and its GPU's address
            handle = ask("DeviceGetHandleByPciBusId", pci_address)
        if handle is None:
            return None
        own = ask("DeviceGetUUID", handle)
        everyone = [ask("DeviceGetHandleByIndex", index) for index in range(ask("DeviceGetCount") or 0)]
        others = {ask("DeviceGetUUID", other): other for other in everyone if other is not None}
        links = {key: ask("DeviceGetP2PStatus", handle, other, NVLINK) for key, other in others.items() if key != own}
        peers = None if None in links.values() else [key for key, status in links.items() if status == LINKED]

        reasons = ask("DeviceGetCurrentClocksEventReasons", handle)
        reasons = reasons or ask("DeviceGetCurrentClocksThrottleReasons", handle) or 0  # its name in older drivers
        complaints = [words for bits, words in SLOWDOWNS.items() if reasons & bits][:1]
        limit, usual = ask("DeviceGetEnforcedPowerLimit", handle), ask("DeviceGetPowerManagementDefaultLimit", handle)
        if limit and usual and limit < 0.95 * usual:
            complaints.append(f"its power is capped at {limit // 1000} of {usual // 1000} W")
        mig = (ask("DeviceGetMigMode", handle) or [0])[0] == 1
        errors = ask("DeviceGetTotalEccErrors", handle, UNCORRECTED, SINCE_LOADING) or 0
        return Card(own or uuid, peers, mig, complaints, errors)
