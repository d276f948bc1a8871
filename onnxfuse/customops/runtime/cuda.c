// Runs a planned nest on a GPU: chooses among the loops of maps.cuh and teams.cuh, and writes out their
// parameter.

#include "geometry.h"
#include "kernel.h"

enum { PACKS, ELEMENTS, ELEMENTS64, TILES };
enum { HELD, CHUNKED, STREAMED, STREAMED64 };
enum {
    SHORT_ROW = 32,  // in packs; in shorter rows, too many would run over a row's end
    WARP = 32,
    FULL_GPU = 256 * 1024,  // threads
    SHARE = 32,             // the fewest elements of a row that are worth a thread of a further team
    PARAMETER_BYTES = 4096,
    MOST_BLOCKS = 1 << 20,  // with 64-bit indices; such a kernel loops over the rest of its work
};

static int fits_32_bits(const of_loop *loop) {
    for (int k = 0; k < loop->operands; k++) {
        int64_t reach = 0;
        for (int axis = 0; axis < loop->rank && !loop->nest->roles[k].is_index; axis++)
            reach += __builtin_llabs(loop->strides[k][axis]) * (loop->sizes[axis] - 1);
        if (reach > INT32_MAX) return 0;
    }
    return loop->rows * of_most(loop->length, 1) <= INT32_MAX;
}

// floor(2**bits * (2**shift - size) / size) + 1 is the magic number.
static of_axis divisor(uint64_t size, int bits) {
    const int shift = size > 1 ? 64 - __builtin_clzll(size - 1) : 0;
    uint64_t rest = (1ull << shift) - size, quotient = bits == 32 ? (rest << 32) / size : 0;
    for (int bit = 0; bit < 64 && bits == 64; bit++) {  // long division; a size is below 2**63
        quotient = 2 * quotient + ((rest *= 2) >= size);
        rest -= quotient & 1 ? size : 0;
    }
    return (of_axis){size, quotient + 1, shift};
}

// The parameter is device.cuh's of_plan.
static void launch(of_call *call, const of_loop *loop, int variant, int bits, of_geometry geometry,
                   int64_t blocks, int64_t threads) {
    struct {
        of_geometry geometry;
        uint64_t words[(PARAMETER_BYTES - sizeof(of_geometry)) / 8];
    } plan;
    plan.geometry = geometry;
    plan.geometry.rank = loop->rank;
    uint64_t *word = plan.words;
    const int axes = (int)of_most(loop->nest->rank, 2);
    for (int axis = 0; axis < axes; axis++) {
        const of_axis by = divisor(axis < loop->rank ? loop->sizes[axis] : 1, bits);
        *word++ = by.size, *word++ = by.magic, *word++ = by.shift;
    }
    for (int k = 0; k < loop->operands; k++) *word++ = loop->start[k];
    for (int k = 0; k < loop->operands; k++)
        for (int axis = 0; axis < axes; axis++) *word++ = axis < loop->rank ? loop->strides[k][axis] : 0;
    of_launch(call, loop->nest->first + variant, (int)(bits == 64 ? of_least(blocks, MOST_BLOCKS) : blocks),
              (int)threads, &plan);
}

static int is_dense(const of_loop *loop, int operand) {
    int64_t elements = 1;
    for (int axis = 0; axis < loop->rank; elements *= loop->sizes[axis++])
        if (loop->sizes[axis] > 1 && loop->strides[operand][axis] != elements) return 0;
    return 1;
}

// Whether the operands that were expected not to change along the first axis do not.
static int is_as_expected(const of_loop *loop) {
    for (int k = 0; k < loop->operands; k++)
        if (loop->nest->roles[k].uniform && loop->strides[k][0]) return 0;
    return 1;
}

static int fits_packs(const of_loop *loop, int lanes) {
    for (int k = 0; k < loop->operands; k++) {
        const of_role *role = &loop->nest->roles[k];
        if (role->dense && !role->uniform && (!is_dense(loop, k) || loop->start[k] % (lanes * role->width)))
            return 0;
    }
    return loop->together && is_as_expected(loop) &&
           (loop->sizes[1] == 1 || loop->sizes[0] % lanes == 0 || loop->sizes[0] >= SHORT_ROW * lanes);
}

static void run_map(of_call *call, of_loop *loop) {
    const of_nest *nest = loop->nest;
    int second = 0;
    for (int k = 0; k < loop->operands && !second; k++)
        second = nest->roles[k].across ? of_across(loop, k) : 0;
    const int lanes = nest->lanes, narrow = fits_32_bits(loop);
    if (narrow && second && of_least(loop->sizes[0], loop->sizes[second]) >= OF_TILE / 4) {
        of_move_axis(loop, second, 1);
        of_geometry tiles = {1, .rows = loop->sizes[1], .length = loop->sizes[0]};
        for (int axis = 0; axis < loop->rank; axis++)
            tiles.total *= loop->sizes[axis] = of_parts(loop->sizes[axis], axis < 2 ? OF_TILE : 1);
        return launch(call, loop, TILES, 32, tiles, tiles.total, OF_THREADS);
    }
    const int variant = !narrow ? ELEMENTS64 : fits_packs(loop, lanes) ? PACKS : ELEMENTS;
    const int64_t each = OF_THREADS * nest->depth * (variant == PACKS ? lanes : 2);
    launch(call, loop, variant, narrow ? 32 : 64, (of_geometry){loop->rows}, of_parts(loop->rows, each),
           OF_THREADS);
}

static int64_t power_of_two(int64_t wanted, int64_t most) {
    int64_t power = 1;
    while (power < wanted && power < most) power *= 2;
    return power;
}

// A store with no stride along a row has one element for it.
static int has_packed_rows(const of_loop *loop) {
    const int lanes = loop->nest->lanes;
    for (int k = 0; k < loop->operands; k++) {
        const of_role *role = &loop->nest->roles[k];
        const int is_single = role->uniform || (k >= loop->nest->loads && !loop->strides[k][0]);
        if (is_single || role->is_index || !loop->start[k]) continue;
        if (loop->strides[k][0] != 1 || loop->start[k] % (lanes * role->width)) return 0;
        for (int axis = 1; axis < loop->rank; axis++)
            if (loop->strides[k][axis] % lanes) return 0;
    }
    return loop->length % lanes == 0;
}

// Returns the threads in a block.
static int64_t form_teams(of_geometry *geometry, int64_t wanted, int64_t most) {
    const int64_t columns = geometry->columns;
    const int is_block = columns == 1 && wanted > WARP;
    const int64_t team =
        is_block ? of_least(of_parts(wanted, WARP) * WARP, most) : power_of_two(wanted, most / columns);
    const int64_t threads = is_block ? team : of_most(OF_THREADS, team * columns);
    geometry->team = team, geometry->by_team = divisor(team, 32);
    geometry->within = is_block ? ~0u : team * columns - 1;
    geometry->total = of_parts(geometry->rows, geometry->block_rows = threads / team);
    return threads;
}

static int run_reduction(of_call *call, of_loop *loop) {
    const of_nest *nest = loop->nest;
    // Where the innermost axis is kept, neighbouring threads take neighbouring rows.
    const int64_t columns = loop->reduced & 1 ? 1 : power_of_two(loop->sizes[0], WARP), length = loop->length;
    int reduced = 0;
    for (int axis = 0; axis < loop->rank; axis++)
        if (loop->reduced >> axis & 1) of_move_axis(loop, axis, reduced++);
    // An empty row still has a place, for its totals.
    for (int axis = 0; axis < reduced && !length; axis++) loop->sizes[axis] = 1;

    const int narrow = fits_32_bits(loop);
    const int is_plain = narrow && reduced == 1 && length && length < INT32_MAX / 2 && is_as_expected(loop);
    const int fits = loop->together && length * columns <= OF_MOST_THREADS / 2 * nest->depth;
    const int variant = is_plain ? (fits ? HELD : CHUNKED) : narrow ? STREAMED : STREAMED64;
    of_geometry whole = {.rows = loop->rows, .length = length, .wanted = loop->wanted,
                         .together = loop->together, .packed = is_plain && has_packed_rows(loop),
                         .columns = columns, .parts = 1, .loads = nest->loads};
    // With few rows in flight, a later pass finds them in the cache. A single pass gains nothing by that.
    const int rereads = loop->together && nest->passes > 1;
    const int64_t most = variant == CHUNKED && rereads ? OF_MOST_THREADS : OF_MOST_THREADS / 2;
    const int64_t each = variant == CHUNKED ? OF_CHUNK(nest->lanes, nest->depth) : nest->depth;
    const int64_t threads = form_teams(&whole, of_parts(length, each), most), blocks = whole.total;
    const int64_t parts = of_least(length / (whole.team * SHARE), FULL_GPU / (blocks * threads));
    // A second stage is worth its launch if it saves most of the time; with several passes, even more.
    if (parts >= (rereads ? 8 : 2)) {
        if (rereads) return 0;
        whole.partials = of_scratch(call, nest->stores * loop->rows * parts, 8);
        if (call->failed) return 1;
        of_geometry first = whole;
        first.total *= first.parts = parts;
        launch(call, loop, variant, narrow ? 32 : 64, first, first.total, threads);
        whole.gathered = parts, whole.wanted = 0;
    }
    launch(call, loop, variant, narrow ? 32 : 64, whole, blocks, threads);
    return 1;
}

int of_run_on_cuda(of_call *call, of_loop *loop) {
    for (int k = loop->nest->loads; k < loop->operands; k++)
        if (loop->nest->roles[k].fold) return run_reduction(call, loop);
    return run_map(call, loop), 1;
}
