// How a CPU runs a loop: in tiles, which tiling.c chooses and cpu.c walks.
//
// A group is the tiles that share their place along the kept axes. One thread takes a group through every pass,
// so its rows stay in that thread's cache. Operands that do not lie as a block needs them are staged.
#pragma once

#include "kernel.h"

// One operand of one pass.
typedef struct {
    uint8_t operand;
    uint8_t staged;
    uint8_t is_bundled;  // whether the block moves it together with its leader, wherever that lies
    uint16_t collapsed;  // a bit for each axis along which the block sees just one of its elements
    int64_t slot;        // where in a task's memory its tile is; the line before it says what the tile holds
} of_port;

typedef struct {
    of_block block;  // null if each store is just a load
    int once;
    int flat;  // whether a tile is handed to the block as one long row
    int streams;  // whether its stores go past the caches
    int loads, ports;
    int hints;  // how many operands follow the ports, only to be prefetched
    of_port port[2 * OF_MAX_OPERANDS];
} of_route;

typedef struct {
    int64_t extents[OF_MAX_RANK];  // of a whole tile
    int64_t counts[OF_MAX_RANK];   // of tiles along each axis
    int64_t groups, pieces;        // pieces are the tiles of one group
    int64_t tasks;
    int64_t segments;  // into how many tasks each group is split, when there are too few of them
    // A task's memory starts with a float64 or an int64 for each row of a group, for each total.
    int64_t rows, row_strides[OF_MAX_RANK];
    int64_t totals_bytes, bytes;
    int64_t totals[OF_MAX_STORES], private[OF_MAX_STORES];  // where each store has those, and its own elements
    int routes;
    of_route route[OF_MAX_STORES];
} of_tiling;

// Returns 0 if the passes would be better run one at a time. It may reorder the loop's axes.
int of_tile(of_tiling *tiling, of_loop *loop, const of_call *call);

// Two axes of a tensor, with strides in elements.
typedef struct {
    int64_t start, across, down;
} of_grid;

// The runtime's own loops over `rows` rows of `n` elements, for one instruction set.
typedef struct {
    void (*copy)(const of_grid *to, const of_grid *from, int64_t rows, int64_t n, const of_role *role);
    // Adds contiguous rows into accumulators.
    void (*fold)(const of_grid *to, const of_grid *from, int64_t rows, int64_t n, const of_role *role);
    void (*round)(float *to, const double *from, int64_t n);
} of_rectangles;
