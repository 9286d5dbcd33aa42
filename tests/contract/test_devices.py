"""Devices, entry points, errors, and NVML's view of the same GPU."""

import pynvml
import pytest
from contract.remote import MIB, eventually, fails

FOUND, NO_SUCH_SYMBOL, VERSION_TOO_OLD = range(3)
PER_THREAD_STREAM = 2


@pytest.fixture(scope="module")
def handle(gpu):
    return gpu.with_nvml().nvmlDeviceGetHandleByUUID(gpu.uuid())


def test_the_name_says_whether_it_is_simulated(gpu, driver):
    assert (b"Simulated" in gpu.cuDeviceGetName(100, 0)) == (driver == "simulated")


def test_device_queries(gpu):
    assert gpu.cuDeviceGet(0) == 0
    with fails("INVALID_DEVICE"):
        gpu.cuDeviceGet(gpu.cuDeviceGetCount())
    assert gpu.cuDeviceTotalMem(0) == gpu.cuMemGetInfo()[1]
    assert gpu.cuDeviceGetAttribute("CU_DEVICE_ATTRIBUTE_WARP_SIZE", 0) == 32
    for feature in "UNIFIED_ADDRESSING", "MEMORY_POOLS_SUPPORTED", "VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED":
        assert gpu.cuDeviceGetAttribute(f"CU_DEVICE_ATTRIBUTE_{feature}", 0) == 1


def test_error_names(gpu):
    assert gpu.cuGetErrorName("CUDA_ERROR_OUT_OF_MEMORY") == b"CUDA_ERROR_OUT_OF_MEMORY"
    assert gpu.cuGetErrorString("CUDA_ERROR_OUT_OF_MEMORY") == b"out of memory"
    assert gpu.by_name("cuGetErrorName", 12345, None) == [1, 0]


def test_functions_are_exported_by_their_versioned_names(gpu):
    code, address = gpu.by_name("cuMemAlloc_v2", None, MIB)
    assert code == 0
    assert gpu.cuMemGetAddressRange(address + 5) == [address, MIB]
    assert gpu.by_name("cuMemFree_v2", address) == [0]


def test_a_base_name_leads_to_a_working_function(gpu):
    code, free, status = gpu.look_up("cuMemFree", 12000)
    assert (code, status) == (0, FOUND)
    address = gpu.cuMemAlloc(MIB)
    assert gpu.call_address(free, address) == 0
    with fails("INVALID_VALUE"):
        gpu.cuMemFree(address)


def test_the_version_picks_the_variant(gpu):
    v2, still_v2, v3, v4 = (gpu.look_up("cuCtxCreate", version)[1] for version in (3020, 11030, 11040, 12050))
    assert v2 == still_v2
    assert len({v2, v3, v4, None}) == 4
    assert gpu.look_up("cuMemAllocAsync", 11000) == [0, None, VERSION_TOO_OLD]
    assert gpu.look_up("cuMemAlloc", gpu.cuDriverGetVersion() + 1000)[0] == 1


def test_the_per_thread_flag_picks_a_twin_where_there_is_one(gpu):
    def addresses(name):
        return {gpu.look_up(name, 12000, flags)[1] for flags in (0, PER_THREAD_STREAM)} - {None}

    assert len(addresses("cuLaunchKernel")) == len(addresses("cuMemcpyHtoD")) == 2
    assert len(addresses("cuMemAlloc")) == 1


def test_an_unknown_symbol_is_a_success_without_an_address(gpu):
    assert gpu.look_up("cuNoSuchThing", 12000) == [0, None, NO_SUCH_SYMBOL]
    assert gpu.look_up("cuNoSuchThing", 11030, 0, "cuGetProcAddress")[1] is None


def test_the_look_up_finds_itself(gpu):
    old, new = (gpu.look_up("cuGetProcAddress", version)[1] for version in (11030, 12000))
    assert old != new
    expected = gpu.look_up("cuMemAlloc", 11030)
    assert gpu.look_up("cuMemAlloc", 11030, 0, new) == expected
    assert gpu.look_up("cuMemAlloc", 11030, 0, old)[:2] == expected[:2]


def test_nvml_and_cuda_describe_the_same_gpu(gpu, handle):
    assert gpu.nvmlDeviceGetCount() >= gpu.cuDeviceGetCount()
    assert gpu.nvmlDeviceGetUUID(handle) == gpu.uuid()
    assert gpu.cuDeviceGetName(100, 0).split(b"\0")[0].decode() == gpu.nvmlDeviceGetName(handle)
    pci = gpu.nvmlDeviceGetPciInfo(handle)
    assert pci.bus == gpu.cuDeviceGetAttribute("CU_DEVICE_ATTRIBUTE_PCI_BUS_ID", 0)
    address = gpu.cuDeviceGetPCIBusId(32, 0).split(b"\0")[0]
    assert pci.busId.lower().endswith(address.decode().lower())
    assert gpu.cuDeviceGetByPCIBusId(address) == 0
    assert gpu.nvmlSystemGetCudaDriverVersion() >= 12000
    assert int(gpu.nvmlSystemGetDriverVersion().split(".")[0]) >= 525


def test_nvml_refuses_gpus_that_are_not_there(gpu, handle):
    with fails("InvalidArgument"):
        gpu.nvmlDeviceGetHandleByIndex(gpu.nvmlDeviceGetCount())
    with fails("NotFound"):
        gpu.nvmlDeviceGetHandleByUUID("GPU-00000000-0000-0000-0000-000000000000")


def test_nvml_modes_and_load(gpu, handle):
    assert gpu.nvmlDeviceGetComputeMode(handle) == gpu.cuDeviceGetAttribute(
        "CU_DEVICE_ATTRIBUTE_COMPUTE_MODE", 0
    )
    assert 0 <= gpu.nvmlDeviceGetUtilizationRates(handle).gpu <= 100


def test_nvml_memory_adds_up(gpu, handle):
    old = gpu.nvmlDeviceGetMemoryInfo(handle)
    new = gpu.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2)
    assert old.free + old.used == pytest.approx(old.total, abs=2 * MIB)
    assert new.free + new.used + new.reserved == pytest.approx(new.total, abs=2 * MIB)
    assert new.free == pytest.approx(gpu.free_bytes(), abs=16 * MIB)


def test_nvml_sees_an_allocation(gpu, handle):
    def listed_bytes():
        return sum(process.usedGpuMemory or 0 for process in gpu.nvmlDeviceGetComputeRunningProcesses(handle))

    used, listed = gpu.nvmlDeviceGetMemoryInfo(handle).used, listed_bytes()
    address = gpu.cuMemAlloc(256 * MIB)
    growth = pytest.approx(256 * MIB, abs=8 * MIB)
    assert eventually(lambda: gpu.nvmlDeviceGetMemoryInfo(handle).used - used == growth)
    if listed:  # a container may hide the list
        assert listed_bytes() - listed == growth
    assert gpu.pid not in [process.pid for process in gpu.nvmlDeviceGetGraphicsRunningProcesses(handle)]
    gpu.cuMemFree(address)


def test_nvml_counts_its_users_and_ignores_visible_devices(machine):
    process = machine.start(CUDA_VISIBLE_DEVICES="").with_nvml().with_nvml()
    process.nvmlShutdown()
    assert process.nvmlDeviceGetCount() >= 1
    process.nvmlShutdown()
    with fails("Uninitialized"):
        process.nvmlDeviceGetCount()
    with fails("NO_DEVICE"):
        process.cuInit(0)


def test_visible_devices_takes_a_uuid_prefix_and_stops_at_the_first_invalid_item(gpu, machine):
    by_prefix = machine.start(CUDA_VISIBLE_DEVICES=f"{gpu.uuid()[:12]},99,0")
    invalid_first = machine.start(CUDA_VISIBLE_DEVICES="99,0")
    assert by_prefix.with_driver().cuDeviceGetCount() == 1
    assert by_prefix.uuid() == gpu.uuid()
    with fails("NO_DEVICE"):
        invalid_first.cuInit(0)
