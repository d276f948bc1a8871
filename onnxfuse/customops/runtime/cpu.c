// Runs a planned nest on the CPU: shares it among threads, and feeds the generated blocks long rows.

#include <string.h>

#include "kernel.h"

enum {
    SHORT_ROW = 32,          // below this, a row leaves too many lanes idle: rows are joined into tiles
    TILE_BYTES = 32 * 1024,  // for all the operands that are copied; fits any L1 cache
    SLACK = 64,              // a tile's size is a multiple of this, and a fill may overrun by as much
    MAX_TASKS = 64,
    TASK_ALIGNMENT = 64,  // in elements, so that two threads seldom share a cache line
};

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// A position in a loop, as an index for each axis.
typedef struct {
    int64_t index[OF_MAX_RANK];
} cursor;

static void seek(cursor *at, const of_loop *loop, int64_t position) {
    at->index[1] = 0;
    for (int axis = 0; axis < loop->rank; axis++) {
        at->index[axis] = position ? position % loop->sizes[axis] : 0;
        if (position) position /= loop->sizes[axis];
    }
}

static char *address(const cursor *at, const of_loop *loop, int operand) {
    char *data = loop->data[operand];
    for (int axis = 0; axis < loop->rank; axis++) data += at->index[axis] * loop->strides[axis][operand];
    return data;
}

// The largest rectangle of at most `count` elements that starts at the cursor: whole rows, or part of one.
typedef struct {
    int64_t rows, n;
} rectangle;

static rectangle next_rectangle(const cursor *at, const of_loop *loop, int64_t count) {
    const int64_t n = loop->sizes[0], rows = loop->sizes[1] - at->index[1];
    if (at->index[0] || count < n) return (rectangle){1, least(count, n - at->index[0])};
    return (rectangle){rows * n <= count ? rows : count / n, n};
}

static void advance(cursor *at, const of_loop *loop, rectangle done) {
    if ((at->index[0] += done.n) < loop->sizes[0]) return;
    at->index[0] = 0;
    at->index[1] += done.rows;
    for (int axis = 1; axis + 1 < loop->rank && at->index[axis] == loop->sizes[axis]; axis++) {
        at->index[axis] = 0;
        at->index[axis + 1]++;
    }
}

static uint64_t run_in_place(const of_loop *loop, of_block block, int64_t begin, int64_t end) {
    uint64_t faults = 0;
    char *data[OF_MAX_OPERANDS];
    cursor at;
    seek(&at, loop, begin);
    while (begin < end) {
        const rectangle next = next_rectangle(&at, loop, end - begin);
        for (int k = 0; k < loop->operands; k++) data[k] = address(&at, loop, k);
        faults |= block(data, loop->strides[1], next.rows, next.n);
        advance(&at, loop, next);
        begin += next.rows * next.n;
    }
    return faults;
}

// A broadcast row is filled 32 bytes at a time. What runs over, the next row overwrites.
#define COPY_ROWS(type)                                                                               \
    for (int64_t row = 0; row < shape.rows; row++, tile += shape.n * width, from += down) {           \
        if (across) {                                                                                 \
            for (int64_t k = 0; k < shape.n; k++)                                                     \
                memcpy(tile + k * sizeof(type), from + k * across, sizeof(type));                     \
            continue;                                                                                 \
        }                                                                                             \
        type element, __attribute__((vector_size(32))) same = {0};                                    \
        memcpy(&element, from, sizeof element);                                                       \
        same += element;                                                                              \
        for (int64_t k = 0; k < shape.n * width; k += sizeof same) memcpy(tile + k, &same, sizeof same); \
    }

// Copies `count` of a load's elements, from `position` on, into a dense tile.
static void gather(char *tile, const of_loop *loop, int operand, int64_t position, int64_t count) {
    const int64_t width = loop->nest->roles[operand].width;
    const int64_t across = loop->strides[0][operand], down = loop->strides[1][operand];
    cursor at;
    seek(&at, loop, position);
    while (count) {
        const rectangle shape = next_rectangle(&at, loop, count);
        const char *from = address(&at, loop, operand);
        if (across == width && shape.n >= SHORT_ROW)
            for (int64_t row = 0; row < shape.rows; row++, tile += shape.n * width)
                memcpy(tile, from + row * down, (size_t)(shape.n * width));
        else if (width == 1) COPY_ROWS(uint8_t)
        else if (width == 2) COPY_ROWS(uint16_t)
        else if (width == 4) COPY_ROWS(uint32_t)
        else COPY_ROWS(uint64_t)
        advance(&at, loop, shape);
        count -= shape.rows * shape.n;
    }
}

// Makes one long row of the whole loop, by copying the operands that are not dense, a tile at a time.
static uint64_t run_in_tiles(const of_loop *loop, of_block block, int64_t begin, int64_t end) {
    _Alignas(SLACK) char tiles[TILE_BYTES];
    char *data[OF_MAX_OPERANDS];
    int64_t periods[OF_MAX_OPERANDS], copied = 0, widest = 1;
    for (int k = 0; k < loop->operands; k++)
        if ((periods[k] = of_period(loop, k))) {
            copied++;
            if (loop->nest->roles[k].width > widest) widest = loop->nest->roles[k].width;
        }
    // Filling a tile costs as much as using it, so an operand that repeats should get to use it often.
    const int64_t room = least(TILE_BYTES / SLACK / (copied ? copied : 1), 4096 / SLACK + 1) * SLACK;
    const int64_t most = least((room - SLACK) / widest, (end - begin) / 8 + 4 * SLACK);
    int64_t common = 1;
    for (int k = 0; k < loop->operands; k++)
        if (periods[k] > common && periods[k] <= most) common = periods[k];
    if (common * SLACK <= most) common *= SLACK;
    const int64_t length = most / common * common;

    uint64_t faults = 0;
    for (int64_t position = begin; position < end; position += length) {
        const int64_t count = least(length, end - position);
        char *tile = tiles;
        for (int k = 0; k < loop->operands; k++) {
            if (!periods[k]) {
                data[k] = loop->data[k] + position * loop->nest->roles[k].width;
                continue;
            }
            data[k] = tile;
            tile += room;
            if (position > begin && length % periods[k] == 0) continue;
            if (loop->data[k])
                gather(data[k], loop, k, position, count);
            else
                memset(data[k], 0, (size_t)room);
        }
        faults |= block(data, loop->strides[1], 1, count);
    }
    return faults;
}

typedef struct {
    const of_loop *loop;
    of_block block;
    uint64_t (*run)(const of_loop *, of_block, int64_t, int64_t);
    int64_t chunk;
    uint64_t faults;
} job;

static void run_task(void *argument, size_t task) {
    job *work = argument;
    const int64_t begin = (int64_t)task * work->chunk;
    const uint64_t faults = work->run(work->loop, work->block, begin, least(begin + work->chunk, work->loop->total));
    if (faults) __atomic_fetch_or(&work->faults, faults, __ATOMIC_RELAXED);
}

// Whether the operands lie along a row as a variant takes them to.
static int fits(const of_loop *loop, int expected) {
    for (int k = 0; k < loop->operands; k++) {
        const of_role *role = &loop->nest->roles[k];
        if (!loop->data[k] || loop->strides[0][k] != (expected && role->uniform ? 0 : role->width)) return 0;
    }
    return 1;
}

uint64_t of_run_on_cpu(of_call *call, const of_loop *loop) {
    const of_nest *nest = loop->nest;
    const of_block *blocks = call->kernel->blocks[call->isa] + 2 * nest->number;
    job work = {loop, blocks[1], run_in_tiles, loop->total, 0};
    if (loop->sizes[0] >= SHORT_ROW || loop->total <= 4 * loop->sizes[0]) {
        const int expected = fits(loop, 1);
        if (expected) work.block = blocks[0];
        if (expected || fits(loop, 0)) work.run = run_in_place;
    }
    if (loop->total * nest->work < 2 * call->grain) return work.run(loop, work.block, 0, loop->total);

    // An even number of equal tasks keeps each thread on the part that its cache holds from the last run.
    const int64_t worthwhile = least(loop->total * nest->work / call->grain, MAX_TASKS);
    const int64_t tasks = 1ll << (63 - __builtin_clzll((uint64_t)worthwhile));
    work.chunk = ((loop->total - 1) / tasks / TASK_ALIGNMENT + 1) * TASK_ALIGNMENT;
    call->parallel(call, run_task, &work, (size_t)((loop->total - 1) / work.chunk + 1));
    return work.faults;
}
