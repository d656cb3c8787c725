// What the probes of a GEMM's register tile share. Each repeats the kernels' default tile on operands in L1.
#pragma once
#define KEXP_TILE_ROWS 6
#define KEXP_TILE_VECTORS (REGISTERS == 32 ? 4 : 2)
#include "tile.h"

constexpr int TILE_STEPS = 96, TILE_SUMS = kexp::TILE_ROWS * kexp::PANEL;

// The terms that share a lane count as one.
extern "C" int flops_per_tile() { return 2 * TILE_STEPS * TILE_SUMS; }
