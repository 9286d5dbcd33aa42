// The cards. NVML sees all of them, whatever CUDA_VISIBLE_DEVICES says.
#include <stdio.h>
#include <string.h>

#include "api.h"

struct pci_info {
    char short_address[16];
    unsigned domain, bus, device, product, subsystem;
    char address[32];
};

struct memory_v1 {
    uint64_t total, free, used;
};

struct memory_v2 {
    unsigned version;
    uint64_t total, reserved, free, used;
};
#define MEMORY_V2 (2 << 24 | sizeof(struct memory_v2))

bool is_card(const struct card *handle) {
    for (int i = 0; i < card_count; i++)
        if (handle == &cards[i]) return true;
    return false;
}

API nvmlDeviceGetCount_v2(unsigned *count) {
    ENTER(count);
    *count = card_count;
    return NVML_SUCCESS;
}

API nvmlDeviceGetHandleByIndex_v2(unsigned index, struct card **card) {
    ENTER(card && index < (unsigned)card_count);
    *card = &cards[index];
    return NVML_SUCCESS;
}

API nvmlDeviceGetHandleByUUID(const char *uuid, struct card **card) {
    ENTER(uuid && card);
    for (int i = 0; i < card_count; i++) {
        if (strcmp(uuid, cards[i].uuid_text) != 0) continue;
        *card = &cards[i];
        return NVML_SUCCESS;
    }
    return NVML_ERROR_NOT_FOUND;
}

API nvmlDeviceGetHandleByPciBusId_v2(const char *address, struct card **card) {
    ENTER(address && card);
    int index = card_at_pci_address(address);
    if (index < 0) return NVML_ERROR_NOT_FOUND;
    *card = &cards[index];
    return NVML_SUCCESS;
}

API nvmlDeviceGetIndex(const struct card *card, unsigned *index) {
    ENTER(is_card(card) && index);
    *index = card - cards;
    return NVML_SUCCESS;
}

API nvmlDeviceGetName(const struct card *card, char *name, unsigned size) {
    ENTER(is_card(card) && name);
    return copy_text(name, size, CARD_NAME);
}

API nvmlDeviceGetUUID(const struct card *card, char *uuid, unsigned size) {
    ENTER(is_card(card) && uuid);
    return copy_text(uuid, size, card->uuid_text);
}

API nvmlDeviceGetPciInfo_v3(const struct card *card, struct pci_info *info) {
    ENTER(is_card(card) && info);
    unsigned char bus = card->pci_bus;
    *info = (struct pci_info){.bus = bus};
    snprintf(info->short_address, sizeof info->short_address, "0000:%02X:00.0", bus);
    snprintf(info->address, sizeof info->address, "00000000:%02X:00.0", bus);
    return NVML_SUCCESS;
}

API nvmlDeviceGetMemoryInfo(const struct card *card, struct memory_v1 *memory) {
    ENTER(is_card(card) && memory);
    uint64_t free_bytes = ledger_free_bytes(card - cards);
    *memory = (struct memory_v1){card->total_bytes, free_bytes, card->total_bytes - free_bytes};
    return NVML_SUCCESS;
}

API nvmlDeviceGetMemoryInfo_v2(const struct card *card, struct memory_v2 *memory) {
    ENTER(is_card(card) && memory);
    if (memory->version != MEMORY_V2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    uint64_t free_bytes = ledger_free_bytes(card - cards);
    *memory = (struct memory_v2){MEMORY_V2, card->total_bytes, 0, free_bytes, card->total_bytes - free_bytes};
    return NVML_SUCCESS;
}

API nvmlDeviceGetComputeMode(const struct card *card, int *mode) {
    ENTER(is_card(card) && mode);
    *mode = card->compute_mode;
    return NVML_SUCCESS;
}

API nvmlDeviceGetCudaComputeCapability(const struct card *card, int *major, int *minor) {
    ENTER(is_card(card) && major && minor);
    *major = COMPUTE_MAJOR;
    *minor = COMPUTE_MINOR;
    return NVML_SUCCESS;
}

API nvmlDeviceGetMigMode(const struct card *card, unsigned *current, unsigned *pending) {
    ENTER(is_card(card) && current && pending);
    return NVML_ERROR_NOT_SUPPORTED;
}

// A container that hides the display server's process does not hide this.
API nvmlDeviceGetDisplayActive(const struct card *card, int *is_active) {
    ENTER(is_card(card) && is_active);
    *is_active = 0;
    for (struct account *account = NULL; (account = ledger_next(account));)
        if (account->graphics && ledger_resident_bytes(account, card - cards)) *is_active = 1;
    return NVML_SUCCESS;
}
