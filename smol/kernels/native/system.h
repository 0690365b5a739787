/* What this process may use of its machine, within a container's limits too. */
#pragma once

#include "base.h"

#define UNKNOWN_BYTES UINT64_MAX

typedef struct {
    uint64_t total, available; /* The second is UNKNOWN_BYTES where the system does not say. */
} SystemMemory;

SystemMemory system_memory(void);
int usable_cores(void);
uint64_t peak_ram_bytes(void);
