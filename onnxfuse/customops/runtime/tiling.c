// Chooses a loop's tiles and tasks. Nothing here depends on the number of threads, so no result does.

#include "tiling.h"

enum {
    SHORT_ROW = 32,          // below this, a row leaves too many lanes idle, and rows are joined
    SHORT_REDUCED_ROW = 16,  // rows that are reduced must be transposed instead, so that pays later
    MAX_CHANNELS = 4,        // and rows that are kept, only where a few shuffles do it
    SHORT_WOVEN_ROW = 12,    // joining rows of interleaved channels takes a copy of each channel
    STAGED_BYTES = 64 * 1024,
    // In elements. Passes share a tile in the cache: of SHARED_TILE, or more where enough tiles remain.
    SMALLEST_BLOCK = 64,
    SMALLEST_TILE = 256,
    SHARED_TILE = 8192,
    LARGEST_TILE = 16384,
    COLUMN_GROUP = 32 * 1024,  // the passes over a group of columns share it in the second cache
    LEAST_ROWS = 16,           // of a tile whose columns are reduced
    LEAST_TURNED = 128,        // of one that is transposed, so that its source is read in long runs
    MOST_FOLDED = 256,         // rows, whose columns a block adds up in their own type
    ALIGNMENT = 64,            // so that whole vectors fit, and two threads seldom share a cache line
    FEW_TASKS = 4,
    MAX_TASKS = 64,
    LEAST_TILES = 16,  // with fewer, or under two to a task, one more would unbalance the threads
    FEW_GROUPS = 4,
    SPLIT_GRAINS = 8,  // the least work that pays for starting the threads again for each pass
};

static int has_short_rows(const of_loop *loop) {
    if (keeps_columns(loop)) return loop->sizes[0] <= MAX_CHANNELS;
    for (int k = 0; k < loop->operands && loop->sizes[0] < SHORT_ROW; k++)
        if (loop->nest->roles[k].period > 1) return loop->sizes[0] < SHORT_WOVEN_ROW;
    return loop->sizes[0] < (loop->reduced ? SHORT_REDUCED_ROW : SHORT_ROW);
}

// In a reduction, vectors run across short rows, along the first axis that is long enough.
static void turn_short_rows(of_loop *loop) {
    for (int axis = 1; axis < loop->rank && has_short_rows(loop); axis++)
        if (loop->sizes[axis] >= SHORT_REDUCED_ROW) of_move_axis(loop, axis, 0);
}

// The reduced axis that a block of columns takes as its rows: the first, unless that leaves it little to do.
static int choose_reduced_axis(const of_loop *loop) {
    int chosen = __builtin_ctz(loop->reduced);
    for (int axis = chosen + 1; axis < loop->rank; axis++)
        if (is_reduced(loop, axis) && loop->sizes[axis] > loop->sizes[chosen] &&
            loop->sizes[0] * loop->sizes[chosen] < SMALLEST_BLOCK)
            chosen = axis;
    return chosen;
}

// Where rows only change places, one side is in as many streams as the second axis is long. So that should be
// the shorter of the two, unless it leaves a block little to do.
static int has_shorter_third_axis(const of_loop *loop) {
    if (loop->reduced || loop->rank < 3 || loop->sizes[2] >= loop->sizes[1]) return 0;
    for (int k = 0; k < loop->operands; k++) {
        const int64_t *strides = loop->strides[k];
        if (strides[0] == 1 && strides[1] && strides[2] == loop->sizes[0])
            return loop->sizes[0] * loop->sizes[2] >= SMALLEST_TILE;
    }
    return 0;
}

// The second axis is one that a transposed operand runs along. Under kept columns, it must be a reduced one.
static int choose_second_axis(of_loop *loop) {
    const int columns = keeps_columns(loop);
    int second = 0;
    for (int k = 0; k < loop->operands && !second; k++) {
        const int axis = of_across(loop, k);
        if (!columns || is_reduced(loop, axis)) second = axis;
    }
    if (columns && !second) second = choose_reduced_axis(loop);
    if (second > 1) of_move_axis(loop, second, 1);
    if (!second && has_shorter_third_axis(loop)) of_move_axis(loop, 2, 1);
    return second;
}

// The bytes that staging takes for each element of a tile.
static int64_t staged_width(const of_tiling *tiling, const of_loop *loop) {
    int64_t bytes = 0;
    for (const of_route *route = tiling->route; route < tiling->route + tiling->routes; route++)
        for (const of_port *port = route->port; port < route->port + route->ports && !route->once; port++)
            if (!(port->collapsed & (loop->reduced ? ALONG | DOWN : ALONG)) &&
                !is_local(loop, port->operand) &&
                (port->staged || !of_lies_right(route, port, loop, loop->sizes)))
                bytes += loop->nest->roles[port->operand].width;
    return bytes;
}

// Whether several passes go over all the elements, and so gain from finding them in the cache.
static int rereads(const of_tiling *tiling) {
    int whole = 0;
    for (int k = 0; k < tiling->routes; k++) whole += !tiling->route[k].once;
    return whole > 1;
}

// The extent that cuts a size into equal parts of at most about `most`.
static int64_t even(int64_t size, int64_t most, int64_t multiple) {
    if (size <= most) return of_most(size, 1);
    return of_least(of_parts(of_parts(size, of_parts(size, of_most(most, 1))), multiple) * multiple, size);
}

static void choose_extents(of_tiling *tiling, const of_loop *loop, int flat, int second) {
    const int64_t total = loop->rows * loop->length, staged = staged_width(tiling, loop);
    const int passes = tiling->routes > 1;
    int64_t most =
        tiling->tasks > 1 ? total / of_most(2 * tiling->tasks, LEAST_TILES) + SMALLEST_TILE : total;
    if (loop->reduced || passes) most = LARGEST_TILE;
    if (staged) most = of_least(of_most(STAGED_BYTES / staged, SMALLEST_TILE), most);
    const int64_t shared = passes ? of_least(most, of_most(total / LEAST_TILES + 1, SHARED_TILE)) : most;
    int64_t *extents = tiling->extents, room = shared;
    if (flat) {
        // Filling a tile costs as much as using it, so an operand that repeats should get to use it often.
        room = of_least(room, total / 8 + SMALLEST_TILE);
        for (int axis = 0; axis < loop->rank; axis++) {
            extents[axis] = even(loop->sizes[axis], room, 1);
            room = extents[axis] < loop->sizes[axis] ? 1 : room / extents[axis];
        }
        return;
    }
    const int columns = keeps_columns(loop);
    const int64_t least = columns ? LEAST_ROWS : LEAST_TURNED;
    int64_t widest = second ? most / of_least(of_most(loop->sizes[1], 1), least) : most;
    if (columns && passes) widest = of_least(widest, loop->rows / tiling->tasks);
    if (columns && rereads(tiling)) widest = of_least(widest, COLUMN_GROUP / of_most(loop->length, 1));
    extents[0] = even(loop->sizes[0], of_most(widest, ALIGNMENT), ALIGNMENT);
    const int64_t tallest = (second ? most : shared) / extents[0];
    extents[1] =
        even(loop->sizes[1], columns ? of_least(tallest, MOST_FOLDED) : tallest, second ? LEAST_ROWS : 1);
    // A tile that takes in the whole of the first axes goes on along the next.
    room = extents[0] < loop->sizes[0] ? 1 : shared / extents[0];
    for (int axis = 2; axis < loop->rank; axis++) {
        room = extents[axis - 1] < loop->sizes[axis - 1] ? 1 : room / extents[axis - 1];
        extents[axis] = even(loop->sizes[axis], room, 1);
    }
}

static int64_t take(of_tiling *tiling, int64_t bytes) {
    tiling->bytes += of_parts(bytes, OF_LINE) * OF_LINE;
    return tiling->bytes - of_parts(bytes, OF_LINE) * OF_LINE;
}

// A private store holds one group. The loads that read it back get its strides.
static void place_private(of_tiling *tiling, of_loop *loop, int store, int once) {
    const of_nest *nest = loop->nest;
    int64_t elements = 1;
    for (int axis = 0; axis < loop->rank; axis++) {
        const int64_t stride = once && is_reduced(loop, axis) ? 0 : elements;
        for (int k = 0; k < loop->operands; k++)
            if (k == store || (k < nest->loads && nest->roles[k].source == store))
                loop->strides[k][axis] = stride;
        elements *= !is_reduced(loop, axis) ? tiling->extents[axis] : once ? 1 : loop->sizes[axis];
    }
    tiling->private[store - nest->loads] = take(tiling, elements * nest->roles[store].width);
}

static void find_slot(of_tiling *tiling, const of_route *route, of_port *port, const of_loop *loop) {
    const of_port *same = of_twin(tiling, route, port, loop);
    const unsigned collapsed = port->collapsed | (route->once ? loop->reduced : 0);
    int64_t bytes = loop->nest->roles[port->operand].width;
    for (int axis = 0; axis < loop->rank; axis++) bytes *= collapsed >> axis & 1 ? 1 : tiling->extents[axis];
    port->slot = same ? same->slot : take(tiling, OF_LINE + bytes) + OF_LINE;
}

static void lay_out(of_tiling *tiling, of_loop *loop) {
    const of_nest *nest = loop->nest;
    tiling->groups = tiling->pieces = tiling->rows = 1;
    for (int axis = 0; axis < loop->rank; axis++) {
        const int64_t size = loop->sizes[axis], extent = tiling->extents[axis];
        tiling->counts[axis] = size == extent ? 1 : of_parts(size, extent);
        *(is_reduced(loop, axis) ? &tiling->pieces : &tiling->groups) *= tiling->counts[axis];
        tiling->row_strides[axis] = is_reduced(loop, axis) ? 0 : tiling->rows;
        tiling->rows *= is_reduced(loop, axis) ? 1 : extent;
    }
    tiling->bytes = 0;
    for (int k = nest->loads; k < loop->operands; k++)
        if (nest->roles[k].fold) tiling->totals[k - nest->loads] = take(tiling, 8 * tiling->rows);
    tiling->totals_bytes = tiling->bytes;

    for (of_route *route = tiling->route; route < tiling->route + tiling->routes; route++)
        for (of_port *port = route->port; port < route->port + route->ports; port++) {
            const int k = port->operand;
            const int is_total = nest->roles[k].fold;
            if (k >= nest->loads && is_local(loop, k))
                place_private(tiling, loop, k, route->once || is_total);
            // A block that sees all that is reduced gives the finished totals.
            if (is_total && tiling->pieces == 1 && loop->reduced && loop->reduced == port->collapsed)
                port->staged = !is_needed(loop, k);
            port->staged |= !of_lies_right(route, port, loop, tiling->extents);
            if (port->staged) find_slot(tiling, route, port, loop);
        }
}

// An even number of equal tasks keeps each thread on the part that its cache holds from the last run.
// Each takes time to start, so past the first few they grow in size as fast as in number.
static int64_t count_tasks(int64_t work, int64_t grain) {
    int64_t tasks = 1;
    while (tasks < MAX_TASKS && work >= 2 * tasks * grain * of_most(2 * tasks / FEW_TASKS, 1)) tasks *= 2;
    return tasks;
}

int of_tile(of_tiling *tiling, of_loop *loop, const of_call *call) {
    const of_nest *nest = loop->nest;
    if (loop->reduced) turn_short_rows(loop);
    const int64_t total = loop->rows * loop->length, n = loop->sizes[0];
    const of_block *blocks = call->kernel->blocks[call->isa] + nest->first;
    const int is_short = has_short_rows(loop) && total > 4 * n;
    const int second = is_short ? 0 : choose_second_axis(loop);
    // A plain copy takes tiles of any rank as they are.
    const int flat = is_short || (!second && !loop->reduced && nest->passes == 1 && !blocks[1]);
    int64_t work = 0;
    tiling->routes = 0;
    for (int pass = 0; pass < nest->passes; pass++) {
        if (!(nest->pass[pass].stores & loop->wanted)) continue;
        of_connect(&tiling->route[tiling->routes++], loop, blocks + 2 * pass, pass, flat);
        work += nest->pass[pass].work * (nest->pass[pass].once ? loop->rows : total);
    }
    // Columns so long that even a narrow strip of them leaves the cache are better read in whole rows.
    if (tiling->routes > 1 && keeps_columns(loop) && n > ALIGNMENT && loop->length * ALIGNMENT > COLUMN_GROUP)
        return 0;
    tiling->tasks = count_tasks(work, call->grain);
    if (total && total <= SMALLEST_TILE && tiling->tasks == 1)
        for (int axis = 0; axis < loop->rank; axis++) tiling->extents[axis] = loop->sizes[axis];
    else
        choose_extents(tiling, loop, flat, second);
    lay_out(tiling, loop);
    if (tiling->tasks > 1) of_choose_ways(tiling, loop, call->isa);

    tiling->segments = 1;
    if (tiling->groups < FEW_GROUPS && tiling->pieces >= FEW_GROUPS &&
        (tiling->routes == 1 || work >= SPLIT_GRAINS * call->grain)) {
        if (tiling->routes > 1) return 0;
        tiling->segments = of_least(tiling->pieces, tiling->tasks);
    }
    tiling->tasks =
        tiling->segments > 1 ? tiling->groups * tiling->segments : of_least(tiling->tasks, tiling->groups);
    return 1;
}
