/* Getting memory, and measuring it. */
#pragma once

#include "kernels.h"

/* Zeroed, aligned to a cache line, and held until the process ends. Pages cost nothing until they are touched. */
void *allocate(uint64_t size);

uint64_t peak_ram_bytes(void);

/* The bytes a second that all threads sustain over `size` bytes, with the best number of streams. */
double measure_bandwidth(const Kernels *kernels, uint64_t size);
