// Says how each operand of a pass reaches its block: in place or staged, and through the caches or past them.

#include "tiling.h"

enum {
    UNCACHED_BYTES = 48 << 20,  // a loop that touches more would push its own results out of the last cache
    LONG_ROW = 2048,            // a run this long can be streamed whatever its ends, or backwards
    BUSY_WORK = 16,             // a pass that computes this much is not delayed by a needless prefetch
    PAGE = 4096,
    IN_FLIGHT = 384,  // the bytes that a loop has yet to store when it loads the next
};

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
    if (role->fold) {
        const int reduces_columns = keeps_columns(loop) && is_reduced(loop, 1);
        return !flat && (loop->nest->reduces_rows ? is_reduced(loop, 0) : reduces_columns);
    }
    if (role->period && (flat || loop->strides[k][0] != role->period)) return 0;
    const int leader = k + role->leader;
    const int64_t seat = loop->start[leader] + role->place * role->width;
    if (leader != k && !(loop->start[k] == seat && move_alike(loop, k, leader))) return 0;
    if (!(role->uniform >> pass & 1)) return 1;
    if (flat) return still_axes(loop, k) == (1u << loop->rank) - 1;
    // What is private is uniform just where it was expected to be.
    return is_local(loop, k) ? is_reduced(loop, 0) || loop->sizes[0] == 1 : !loop->strides[k][0];
}

void of_connect(of_route *route, const of_loop *loop, const of_block *blocks, int number, int flat) {
    const of_nest *nest = loop->nest;
    const of_pass *pass = &nest->pass[number];
    route->once = pass->once, route->flat = flat || pass->once;
    route->ports = route->loads = route->hints = 0, route->way = OF_PLAINLY;
    route->prefetches = loop->together && (is_far(loop) || pass->work >= BUSY_WORK);
    int expected = blocks[1] != NULL;
    for (int k = 0; k < loop->operands; k++) {
        if (!(nest->roles[k].feeds & pass->stores)) continue;
        route->port[route->ports++].operand = (uint8_t)k;
        route->loads += k < nest->loads;
        expected = expected && is_as_expected(loop, k, number, route->flat);
    }
    for (int k = 0; k < loop->operands && nest->passes > 1; k++)
        if (nest->roles[k].ahead >> number & 1)
            route->port[route->ports + route->hints++].operand = (uint8_t)k;
    route->block = blocks[expected];
    for (of_port *port = route->port; port < route->port + route->ports; port++) {
        const int k = port->operand;
        const of_role *role = &nest->roles[k];
        const int is_loaded_once = role->uniform >> number & 1 || (role->is_index && role->period);
        const int is_uniform = route->block && (role->is_scalar || (expected && is_loaded_once));
        port->collapsed = expected && role->fold ? (nest->reduces_rows ? ALONG : DOWN)
                          : is_uniform           ? ALONG
                                                 : 0;
        if (k < nest->loads && route->block && (is_uniform || !route->flat))
            port->collapsed |= still_axes(loop, k) & ~ALONG;
        port->is_bundled = expected && !role->is_index && (role->period || role->leader);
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

int of_lies_right(const of_route *route, const of_port *port, const of_loop *loop, const int64_t *extents) {
    const int64_t *strides = loop->strides[port->operand];
    if (port->is_bundled || port->collapsed & ALONG) return 1;
    return route->flat ? is_dense(loop, strides, extents, route->once)
                       : strides[0] == 1 || loop->sizes[0] == 1;
}

// Passes share their loads, and pieces of a Concat or Split often turn out to.
const of_port *of_twin(const of_tiling *tiling, const of_route *route, const of_port *port,
                       const of_loop *loop) {
    const int k = port->operand;
    const of_role *role = &loop->nest->roles[k];
    if (k >= loop->nest->loads || role->source >= 0) return NULL;
    for (const of_route *earlier = tiling->route; earlier <= route; earlier++)
        for (const of_port *other = earlier->port; other < earlier->port + earlier->loads && other != port;
             other++) {
            const of_role *its = &loop->nest->roles[other->operand];
            if (other->staged && earlier->once == route->once && other->collapsed == port->collapsed &&
                loop->start[other->operand] == loop->start[k] && its->source < 0 &&
                its->width == role->width && its->is_index == role->is_index &&
                move_alike(loop, other->operand, k))
                return other;
        }
    return NULL;
}

static int is_bulk(const of_loop *loop, int k) {
    return loop->strides[k][0] && (loop->strides[k][1] || loop->sizes[1] == 1) && !is_local(loop, k);
}

// A CPU compares only places within a page, so a load waits for a streamed store that seems to overlap it.
static int seems_to_overtake(int64_t store, int64_t load) {
    const uint64_t lead = (uint64_t)(store - load) % PAGE;
    return lead && lead < IN_FLIGHT;
}

static of_way streamed_way(const of_route *route, const of_loop *loop) {
    // The lines at the ends of a row that is not a whole number of them must be fetched, and are waited for.
    if (route->once || (loop->sizes[0] < LONG_ROW && loop->sizes[0] % (OF_LINE / 4))) return OF_PLAINLY;
    int forwards = 1, backwards = loop->sizes[0] * loop->sizes[1] >= LONG_ROW;
    for (const of_port *port = route->port + route->loads; port < route->port + route->ports; port++)
        for (int k = 0; k < loop->nest->loads; k++) {
            const int64_t to = loop->start[port->operand], from = loop->start[k];
            // What a pass has just read is in the cache anyway. A total's order must not depend on addresses.
            if (port->staged || to == from || loop->nest->roles[port->operand].fold) return OF_PLAINLY;
            if (!is_bulk(loop, k) || !move_alike(loop, k, port->operand)) continue;
            forwards &= !seems_to_overtake(to, from), backwards &= !seems_to_overtake(from, to);
        }
    return forwards ? OF_STREAMED : backwards ? OF_BACKWARDS : OF_PLAINLY;
}

// Whether what lies a little way on in each large operand is what the loop needs next.
static int runs_on(const of_tiling *tiling, const of_loop *loop) {
    for (int k = 0; k < loop->operands && tiling->extents[0] < LONG_ROW; k++) {
        const int64_t *strides = loop->strides[k];
        if (is_bulk(loop, k) && strides[1] != strides[0] * tiling->extents[0]) return 0;
    }
    return 1;
}

void of_choose_ways(of_tiling *tiling, const of_loop *loop, int isa) {
    int64_t bytes = 0;
    for (int k = 0; k < loop->operands; k++)
        if (is_bulk(loop, k)) bytes += loop->nest->roles[k].width * loop->rows * loop->length;
    of_route *last = &tiling->route[tiling->routes - 1];
    // Those cores stream slowly, and on their own they ask for too little ahead.
    if (of_is_skylake(isa) && runs_on(tiling, loop))
        tiling->route[0].way = OF_PREFETCHED;
    else if (bytes >= UNCACHED_BYTES)
        last->way = streamed_way(last, loop);
}
