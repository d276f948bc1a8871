// The head of a CUDA kernel's one parameter: how its work is shared among threads.
#pragma once

#include "scalar.h"

enum {
    OF_THREADS = 128,        // in a block
    OF_MOST_THREADS = 1024,  // in a block that reduces a long row
    OF_TILE = 32,            // the side of a square that is transposed
};

// How many elements of a chunked row a thread takes at once.
#define OF_CHUNK(lanes, depth) ((depth) / 2 > (lanes) ? (depth) / 2 : (lanes))

// n / size is (the high half of n * magic, plus n) >> shift, for an n whose top bit is clear.
typedef struct {
    u64 size, magic, shift;
} of_axis;

typedef struct {
    u64 total;  // elements, tiles, or blocks' worth of rows
    u64 rank;
    // Of a reduction: how many rows there are, and their elements. Of tiles: the sizes of the two tiled axes.
    u64 rows, length;
    // The rest is for reductions.
    u64 wanted, together;  // as in of_loop
    u64 packed;            // whether every row is contiguous, aligned, and a whole number of packs
    u64 team;              // how many threads share a row: a power of two, unless they are the whole block
    of_axis by_team;
    u64 columns;     // how many rows take turns, thread by thread
    u64 within;      // the bits of a thread's number that tell apart the threads of those rows
    u64 block_rows;  // how many rows a block has
    u64 parts;       // how many teams share a row; each leaves its totals in `partials`
    u64 gathered;    // if not 0, nothing is computed: this many partial totals of each row are combined
    u64 partials, loads;
} of_geometry;
