/* Loading a model whose weights all stay in memory. */
#pragma once

#include "flash.h"
#include "program.h"

void read_units(Program *program, Flash *flash);
