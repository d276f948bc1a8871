// How a CPU runs a loop: in tiles, which tiling.c chooses, routes.c connects to blocks, and cpu.c walks.
//
// A group is the tiles that share their place along the kept axes. One thread takes a group through every
// pass, so its rows stay in that thread's cache. Operands that do not lie as a block needs them are staged.
#pragma once

#include "kernel.h"

// The first two axes, as bits: along a row, and down from one row to the next.
enum { ALONG = 1, DOWN = 2 };

static inline int is_reduced(const of_loop *loop, int axis) { return loop->reduced >> axis & 1; }
static inline int keeps_columns(const of_loop *loop) { return loop->reduced && !is_reduced(loop, 0); }
static inline int is_needed(const of_loop *loop, int k) { return loop->nest->roles[k].feeds & loop->wanted; }
static inline int is_local(const of_loop *loop, int k) {
    return loop->nest->roles[k].is_private && loop->together;
}

// Fewer elements are often in a near cache, and prefetching them only takes time.
static inline int is_far(const of_loop *loop) { return loop->rows * loop->length >= 1 << 20; }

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
    of_way way;
    int loads, ports;
    int hints;       // how many operands follow the ports, only to be prefetched
    int prefetches;  // whether that pays at these sizes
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
    int64_t totals[OF_MAX_STORES], private[OF_MAX_STORES];  // where a store's accumulators and elements are
    int routes;
    of_route route[OF_MAX_STORES];
} of_tiling;

// Returns 0 if the passes would be better run one at a time. It may reorder the loop's axes.
int of_tile(of_tiling *tiling, of_loop *loop, const of_call *call);

// Chooses a pass's variant, lists its operands, and says which are staged whatever the tiles.
void of_connect(of_route *route, const of_loop *loop, const of_block *blocks, int number, int flat);
// Whether the block could take an operand's tiles from where they are.
int of_lies_right(const of_route *route, const of_port *port, const of_loop *loop, const int64_t *extents);
// A load that was staged before this one, and whose tile would hold the same elements; or null.
const of_port *of_twin(const of_tiling *tiling, const of_route *route, const of_port *port,
                       const of_loop *loop);
// Says how each route deals with memory, in a loop that is large enough to share among threads.
void of_choose_ways(of_tiling *tiling, const of_loop *loop, int isa);
// Whether an instruction set is the best of an Intel Skylake server, or of its successors with the same core.
int of_is_skylake(int isa);

static inline int streams(const of_tiling *tiling) {
    return tiling->route[tiling->routes - 1].way >= OF_STREAMED;
}

// Two axes of a tensor, with strides in elements.
typedef struct {
    int64_t across, down;
} of_grid;

// `rows` rows of `n` elements, as they lie in two places.
typedef struct {
    of_grid to, from;
    int64_t rows, n;
    int is_far;  // whether it is part of a loop that is too large for the near caches
} of_rectangle;

typedef void (*of_mover)(void *to, const void *from, const of_rectangle *shape);

// The runtime's own loops, for one instruction set.
typedef struct {
    // The best loop for a shape, which it may restate. For a total's role, that adds contiguous rows into
    // accumulators; for any other, it copies.
    of_mover (*choose)(of_rectangle *shape, const of_role *role);
    void (*fill)(int64_t *to, int64_t bits, int64_t n);
    void (*round)(float *to, const double *from, int64_t n);
} of_rectangles;
