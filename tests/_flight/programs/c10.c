/* What the shim looks for in PyTorch's libraries. It is compiled once for each of two. */
#include <stdint.h>

#define REPORT _ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE
struct device {
    int8_t type, index;
};
void REPORT(void *address, int64_t size, uint64_t live, uint64_t reserved, struct device device);

#ifdef POOL
void report(void *address, int64_t size, uint64_t live, uint64_t reserved) {
    REPORT(address, size, live, reserved, (struct device){1, 0});
}
#else
int64_t profiled_bytes;
static _Thread_local uint64_t nodes;

void REPORT(void *address, int64_t size, uint64_t live, uint64_t reserved, struct device device) {
    profiled_bytes += size;
}

void make_node(void) { nodes++; }

uint64_t _ZN2at15sequence_number4peekEv(void) { return nodes; }
#endif
