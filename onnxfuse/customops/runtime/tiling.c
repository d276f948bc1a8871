// Chooses a loop's tiles, blocks and tasks. Nothing here depends on the number of threads, so no result does.

#include "tiling.h"

enum {
    SHORT_ROW = 32,          // below this, a row leaves too many lanes idle, and rows are joined
    SHORT_REDUCED_ROW = 16,  // rows that are reduced must be transposed instead, so that pays later
    STAGED_BYTES = 64 * 1024,
    // In elements. The passes over a tile of short rows share it in the first cache.
    SMALLEST_TILE = 256,
    SHARED_TILE = 8192,
    LARGEST_TILE = 16384,
    COLUMN_GROUP = 32 * 1024,  // the passes over a group of columns share it in the second cache
    LEAST_ROWS = 16,           // of a tile whose columns are reduced
    LEAST_TURNED = 128,        // of one that is transposed, so that its source is read in long runs
    MOST_FOLDED = 64,          // rows, whose columns a block adds up in their own type
    ALIGNMENT = 64,            // so that whole vectors fit, and two threads seldom share a cache line
    MAX_TASKS = 64,
    LEAST_TILES = 16,  // with fewer, or under two to a task, one more would unbalance the threads
    FEW_GROUPS = 4,
    UNCACHED_BYTES = 48 << 20,  // a loop that touches more would push its own results out of the last cache
    LONG_ROW = 2048,  // long enough to be streamed whatever its ends, and in either direction
    PAGE = 4096,
    IN_FLIGHT = 256,  // the bytes that a loop has yet to store when it loads the next
};

static int is_reduced(const of_loop *loop, int axis) { return loop->reduced >> axis & 1; }
static int keeps_columns(const of_loop *loop) { return loop->reduced && !is_reduced(loop, 0); }
static int is_needed(const of_loop *loop, int k) { return loop->nest->roles[k].feeds & loop->wanted; }
static int is_local(const of_loop *loop, int k) { return loop->nest->roles[k].is_private && loop->together; }

// The second axis is the first reduced one, under kept columns, or else one that a transposed operand runs
// along.
static int choose_second_axis(of_loop *loop) {
    int second = keeps_columns(loop) ? __builtin_ctz(loop->reduced) : 0;
    for (int k = 0; k < loop->operands && !second; k++) second = of_across(loop, k);
    if (second > 1) of_move_axis(loop, second, 1);
    return second;
}

static unsigned still_axes(const of_loop *loop, int k) {
    // What is private has no strides yet.
    if (is_local(loop, k)) return 0;
    unsigned axes = 0;
    for (int axis = 0; axis < loop->rank; axis++) axes |= (unsigned)!loop->strides[k][axis] << axis;
    return axes;
}

static int move_alike(const of_loop *loop, int a, int b) {
    for (int axis = 0; axis < loop->rank; axis++)
        if (loop->strides[a][axis] != loop->strides[b][axis]) return 0;
    return is_needed(loop, a) && is_needed(loop, b);
}

// Whether an operand lies as a pass's expected variant takes it to.
static int is_as_expected(const of_loop *loop, int k, int pass, int flat) {
    const of_role *role = &loop->nest->roles[k];
    if (role->fold)
        return !flat && (loop->nest->reduces_rows ? is_reduced(loop, 0) : keeps_columns(loop) && is_reduced(loop, 1));
    if (role->period && (flat || loop->strides[k][0] != role->period)) return 0;
    const int leader = k + role->leader;
    if (leader != k && !(move_alike(loop, k, leader) && loop->start[k] == loop->start[leader] + role->place * role->width))
        return 0;
    if (!(role->uniform >> pass & 1)) return 1;
    if (flat) return still_axes(loop, k) == (1u << loop->rank) - 1;
    // What is private is uniform just where it was expected to be.
    return is_local(loop, k) ? is_reduced(loop, 0) || loop->sizes[0] == 1 : !loop->strides[k][0];
}

// Lists a pass's operands, and says which are staged whatever the tiles.
static void connect(of_route *route, const of_loop *loop, const of_block *blocks, int number, int flat) {
    const of_nest *nest = loop->nest;
    const of_pass *pass = &nest->pass[number];
    route->once = pass->once, route->flat = flat || pass->once;
    route->ports = route->loads = route->hints = route->streams = 0;
    int expected = blocks[1] != NULL;
    for (int k = 0; k < loop->operands; k++) {
        if (!(nest->roles[k].feeds & pass->stores)) continue;
        route->port[route->ports++].operand = (uint8_t)k;
        route->loads += k < nest->loads;
        expected = expected && is_as_expected(loop, k, number, route->flat);
    }
    for (int k = 0; k < loop->operands && nest->passes > 1; k++)
        if (nest->roles[k].ahead >> number & 1) route->port[route->ports + route->hints++].operand = (uint8_t)k;
    route->block = blocks[expected];
    for (of_port *port = route->port; port < route->port + route->ports; port++) {
        const int k = port->operand;
        const of_role *role = &nest->roles[k];
        const int is_uniform = route->block && (role->is_scalar || (expected && role->uniform >> number & 1));
        port->collapsed = expected && role->fold ? (nest->reduces_rows ? 1 : 2) : is_uniform;
        if (k < nest->loads && route->block && (is_uniform || !route->flat))
            port->collapsed |= still_axes(loop, k) & ~1u;
        port->is_bundled = expected && (role->period || role->leader);
        port->staged = !port->is_bundled && (role->is_index || role->fold || !is_needed(loop, k));
    }
}

static int is_dense(const of_loop *loop, const int64_t *strides, const int64_t *extents, int once) {
    int64_t elements = 1;
    for (int axis = 0, whole = 1; axis < loop->rank; axis++) {
        if (extents[axis] == 1 || (once && is_reduced(loop, axis))) continue;
        if (!whole || strides[axis] != elements) return 0;
        whole = extents[axis] == loop->sizes[axis];
        elements *= extents[axis];
    }
    return 1;
}

static int lies_right(const of_route *route, const of_port *port, const of_loop *loop, const int64_t *extents) {
    const int64_t *strides = loop->strides[port->operand];
    if (port->is_bundled || port->collapsed & 1) return 1;
    return route->flat ? is_dense(loop, strides, extents, route->once) : strides[0] == 1 || loop->sizes[0] == 1;
}

static int64_t staged_width(const of_tiling *tiling, const of_loop *loop) {
    int64_t bytes = 0;
    for (const of_route *route = tiling->route; route < tiling->route + tiling->routes; route++)
        for (const of_port *port = route->port; port < route->port + route->ports && !route->once; port++)
            if (!(port->collapsed & 1) && !(port->collapsed & 2 && loop->reduced) && !is_local(loop, port->operand) &&
                (port->staged || !lies_right(route, port, loop, loop->sizes)))
                bytes += loop->nest->roles[port->operand].width;
    return bytes;
}

// The extent that cuts a size into equal parts of at most about `most`.
static int64_t even(int64_t size, int64_t most, int64_t multiple) {
    if (size <= most) return of_most(size, 1);
    return of_least(of_parts(of_parts(size, of_parts(size, of_most(most, 1))), multiple) * multiple, size);
}

static void choose_extents(of_tiling *tiling, const of_loop *loop, int flat, int second) {
    const int64_t total = loop->rows * loop->length, staged = staged_width(tiling, loop);
    const int passes = tiling->routes > 1;
    int64_t most = tiling->tasks > 1 ? total / of_most(2 * tiling->tasks, LEAST_TILES) + SMALLEST_TILE : total;
    if (loop->reduced || passes) most = LARGEST_TILE;
    if (staged) most = of_least(of_most(STAGED_BYTES / staged, SMALLEST_TILE), most);
    const int64_t shared = passes ? of_least(most, SHARED_TILE) : most;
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
    if (passes && columns)
        widest =
            of_least(widest, of_least(COLUMN_GROUP / of_most(loop->length, 1), loop->rows / tiling->tasks));
    extents[0] = even(loop->sizes[0], of_most(widest, ALIGNMENT), ALIGNMENT);
    const int64_t tallest = (second ? most : shared) / extents[0];
    extents[1] = even(loop->sizes[1], columns ? of_least(tallest, MOST_FOLDED) : tallest, second ? LEAST_ROWS : 1);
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

// A load that was staged before this one, and whose tile would hold the same elements; or null.
// Passes share their loads, and pieces of a Concat or Split often turn out to.
static const of_port *twin(const of_tiling *tiling, const of_route *route, const of_port *port, const of_loop *loop) {
    const int k = port->operand;
    const of_role *role = &loop->nest->roles[k];
    if (k >= loop->nest->loads || role->source >= 0) return NULL;
    for (const of_route *earlier = tiling->route; earlier <= route; earlier++)
        for (const of_port *other = earlier->port; other < earlier->port + earlier->loads && other != port; other++) {
            const of_role *its = &loop->nest->roles[other->operand];
            if (other->staged && earlier->once == route->once && other->collapsed == port->collapsed &&
                loop->start[other->operand] == loop->start[k] && its->source < 0 && its->width == role->width &&
                its->is_index == role->is_index && move_alike(loop, other->operand, k))
                return other;
        }
    return NULL;
}

static void find_slot(of_tiling *tiling, const of_route *route, of_port *port, const of_loop *loop) {
    const of_port *same = twin(tiling, route, port, loop);
    const unsigned collapsed = port->collapsed | (route->once ? loop->reduced : 0);
    int64_t bytes = loop->nest->roles[port->operand].width;
    for (int axis = 0; axis < loop->rank; axis++) bytes *= collapsed >> axis & 1 ? 1 : tiling->extents[axis];
    port->slot = same ? same->slot : take(tiling, OF_LINE + bytes) + OF_LINE;
}

static int is_bulk(const of_loop *loop, int k) {
    return loop->strides[k][0] && (loop->strides[k][1] || loop->sizes[1] == 1) && !is_local(loop, k);
}

// A CPU compares only places within a page, so a load waits for a streamed store that seems to overlap it.
static int seems_to_overtake(int64_t store, int64_t load) {
    const uint64_t lead = (uint64_t)(store - load) % PAGE;
    return lead && lead < IN_FLIGHT;
}

// Whether the results are better written straight to memory: 1 if so, and -1 if only by going backwards.
static int streams(const of_route *route, const of_loop *loop) {
    int64_t bytes = 0;
    for (int k = 0; k < loop->operands; k++)
        if (is_bulk(loop, k)) bytes += loop->nest->roles[k].width;
    // The lines at the ends of a row that is not a whole number of them must be fetched, and are waited for.
    const int is_long = loop->sizes[0] >= LONG_ROW, is_ragged = !is_long && loop->sizes[0] % (OF_LINE / 4);
    if (bytes * loop->rows * loop->length < UNCACHED_BYTES || route->once || is_ragged) return 0;
    int forwards = 1, backwards = is_long;
    for (const of_port *port = route->port + route->loads; port < route->port + route->ports; port++)
        for (int k = 0; k < loop->nest->loads; k++) {
            const int64_t to = loop->start[port->operand], from = loop->start[k];
            // What a pass has just read is in the cache anyway.
            if (port->staged || to == from) return 0;
            if (!is_bulk(loop, k) || !move_alike(loop, k, port->operand)) continue;
            forwards &= !seems_to_overtake(to, from), backwards &= !seems_to_overtake(from, to);
        }
    return forwards ? 1 : -backwards;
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
            if (k >= nest->loads && is_local(loop, k)) place_private(tiling, loop, k, route->once || nest->roles[k].fold);
            // A block that sees all that is reduced gives the finished totals.
            if (nest->roles[k].fold && tiling->pieces == 1 && loop->reduced && loop->reduced == port->collapsed)
                port->staged = !is_needed(loop, k);
            port->staged |= !lies_right(route, port, loop, tiling->extents);
            if (port->staged) find_slot(tiling, route, port, loop);
        }
}

int of_tile(of_tiling *tiling, of_loop *loop, const of_call *call) {
    const of_nest *nest = loop->nest;
    // In a reduction, vectors run across short rows, which are transposed for that.
    if (loop->reduced && loop->sizes[0] < SHORT_REDUCED_ROW && loop->sizes[1] >= SHORT_REDUCED_ROW) of_move_axis(loop, 1, 0);
    const int64_t total = loop->rows * loop->length, n = loop->sizes[0];
    const of_block *blocks = call->kernel->blocks[call->isa] + nest->first;
    const int is_short =
        n < (loop->reduced ? SHORT_REDUCED_ROW : SHORT_ROW) && total > 4 * n;
    const int second = is_short ? 0 : choose_second_axis(loop);
    // A plain copy takes tiles of any rank as they are.
    const int flat = is_short || (!second && !loop->reduced && nest->passes == 1 && !blocks[1]);
    int64_t work = 0;
    tiling->routes = 0;
    for (int pass = 0; pass < nest->passes; pass++) {
        if (!(nest->pass[pass].stores & loop->wanted)) continue;
        connect(&tiling->route[tiling->routes++], loop, blocks + 2 * pass, pass, flat);
        work += nest->pass[pass].work * (nest->pass[pass].once ? loop->rows : total);
    }
    // Columns so long that even a narrow strip of them leaves the cache are better read in whole rows.
    if (tiling->routes > 1 && keeps_columns(loop) && n > ALIGNMENT && loop->length * ALIGNMENT > COLUMN_GROUP)
        return 0;
    // An even number of equal tasks keeps each thread on the part that its cache holds from the last run.
    tiling->tasks = work < 2 * call->grain
                        ? 1
                        : 1ll << (63 - __builtin_clzll((uint64_t)of_least(work / call->grain, MAX_TASKS)));
    if (total && total <= SMALLEST_TILE && tiling->tasks == 1 && (!keeps_columns(loop) || loop->sizes[1] <= MOST_FOLDED))
        for (int axis = 0; axis < loop->rank; axis++) tiling->extents[axis] = loop->sizes[axis];
    else
        choose_extents(tiling, loop, flat, second);
    lay_out(tiling, loop);
    of_route *last = &tiling->route[tiling->routes - 1];
    last->streams = tiling->tasks > 1 && streams(last, loop);

    tiling->segments = 1;
    if (tiling->groups < FEW_GROUPS && tiling->pieces >= FEW_GROUPS &&
        tiling->tasks > FEW_GROUPS * (tiling->routes > 1)) {
        if (tiling->routes > 1) return 0;
        tiling->segments = of_least(tiling->pieces, tiling->tasks);
    }
    tiling->tasks =
        tiling->segments > 1 ? tiling->groups * tiling->segments : of_least(tiling->tasks, tiling->groups);
    return 1;
}
