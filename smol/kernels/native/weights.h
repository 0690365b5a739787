/* Bringing a packed file's units into memory. */
#pragma once

#include "program.h"

void read_units(Program *program, const char *path);
