// Runs a planned nest on a GPU: chooses among the loops of maps.cuh and teams.cuh, and writes out their
// parameter.

#include "geometry.h"
#include "kernel.h"

enum { PACKS, ELEMENTS, ELEMENTS64, TILES };
enum { HELD, STREAMED, STREAMED64 };
enum {
    SHORT_ROW = 32,  // in packs; in shorter rows, too many would run over a row's end
    WARP = 32,
    FULL_GPU = 128 * 1024,  // threads
    SHARE = 32,             // the fewest elements of a row that are worth a thread of a further team
    PARAMETER_BYTES = 4096,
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
    of_launch(call, loop->nest->first + variant, blocks, (int)threads, &plan);
}

static int is_dense(const of_loop *loop, int operand) {
    int64_t elements = 1;
    for (int axis = 0; axis < loop->rank; elements *= loop->sizes[axis++])
        if (loop->sizes[axis] > 1 && loop->strides[operand][axis] != elements) return 0;
    return 1;
}

// Whether every operand is there, and those that were expected not to change along the first axis do not.
static int is_as_expected(const of_loop *loop) {
    for (int k = 0; k < loop->operands; k++)
        if (loop->nest->roles[k].uniform && loop->strides[k][0]) return 0;
    return loop->together;
}

static int fits_packs(const of_loop *loop, int lanes) {
    for (int k = 0; k < loop->operands; k++) {
        const of_role *role = &loop->nest->roles[k];
        if (role->dense && !role->uniform && (!is_dense(loop, k) || loop->start[k] % (lanes * role->width)))
            return 0;
    }
    return is_as_expected(loop) &&
           (loop->sizes[1] == 1 || loop->sizes[0] % lanes == 0 || loop->sizes[0] >= SHORT_ROW * lanes);
}

static void run_map(of_call *call, of_loop *loop) {
    const of_nest *nest = loop->nest;
    int widest = 1, second = 0;
    for (int k = 0; k < loop->operands; k++) {
        if (!nest->roles[k].is_index) widest = (int)of_most(widest, nest->roles[k].width);
        if (nest->roles[k].across && !second) second = of_across(loop, k);
    }
    const int lanes = 16 / widest, narrow = fits_32_bits(loop);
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

static int run_reduction(of_call *call, of_loop *loop) {
    const of_nest *nest = loop->nest;
    // Where the innermost axis is kept, neighbouring threads take neighbouring rows.
    const int64_t columns = loop->reduced & 1 ? 1 : power_of_two(loop->sizes[0], WARP);
    int reduced = 0;
    for (int axis = 0; axis < loop->rank; axis++)
        if (loop->reduced >> axis & 1) of_move_axis(loop, axis, reduced++);
    // An empty row still has a place, for its totals.
    for (int axis = 0; axis < reduced && !loop->length; axis++) loop->sizes[axis] = 1;
    const int64_t team = power_of_two(of_parts(loop->length, nest->depth), OF_MOST_THREADS / columns);
    const int64_t threads = of_most(OF_THREADS, team * columns), blocks = of_parts(loop->rows, threads / team);
    const int64_t parts = of_most(of_least(loop->length / (team * SHARE), FULL_GPU / (blocks * threads)), 1);
    // A second stage is worth its launch if it saves most of the time; with several passes, it must save more.
    const int split = parts >= (loop->together && nest->passes > 1 ? 16 : 4);
    if (split && loop->together && nest->passes > 1) return 0;

    const int narrow = fits_32_bits(loop);
    const int held =
        narrow && reduced == 1 && loop->length && loop->length <= team * nest->depth && is_as_expected(loop);
    const int variant = held ? HELD : narrow ? STREAMED : STREAMED64;
    of_geometry whole = {blocks, 0, loop->rows, loop->length, loop->wanted, loop->together, team, columns,
                         1,      0, 0,          nest->loads};
    if (split) {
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
