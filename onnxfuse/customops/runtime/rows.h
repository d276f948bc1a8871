// What a block is written in besides the primitives: loads, stores, totals, and the loop along a row.
#pragma once

#include "vector.h"

// index(lane, ...) for each lane, as constants. A loop over the lanes would take long to compile.
#define OF_LIST2(k, index, ...) index((k), __VA_ARGS__), index((k + 1), __VA_ARGS__)
#define OF_LIST4(k, ...) OF_LIST2(k, __VA_ARGS__), OF_LIST2(k + 2, __VA_ARGS__)
#define OF_LIST8(k, ...) OF_LIST4(k, __VA_ARGS__), OF_LIST4(k + 4, __VA_ARGS__)
#define OF_LIST16(k, ...) OF_LIST8(k, __VA_ARGS__), OF_LIST8(k + 8, __VA_ARGS__)
#define OF_LIST32(k, ...) OF_LIST16(k, __VA_ARGS__), OF_LIST16(k + 16, __VA_ARGS__)
#define OF_LIST64(k, ...) OF_LIST32(k, __VA_ARGS__), OF_LIST32(k + 32, __VA_ARGS__)
#define OF_LIST128(k, ...) OF_LIST64(k, __VA_ARGS__), OF_LIST64(k + 64, __VA_ARGS__)
#if OF_LANES == 2
#define OF_LIST(...) OF_LIST2(0, __VA_ARGS__)
#elif OF_LANES == 4
#define OF_LIST(...) OF_LIST4(0, __VA_ARGS__)
#elif OF_LANES == 8
#define OF_LIST(...) OF_LIST8(0, __VA_ARGS__)
#elif OF_LANES == 16
#define OF_LIST(...) OF_LIST16(0, __VA_ARGS__)
#elif OF_LANES == 32
#define OF_LIST(...) OF_LIST32(0, __VA_ARGS__)
#elif OF_LANES == 64
#define OF_LIST(...) OF_LIST64(0, __VA_ARGS__)
#else
#define OF_LIST(...) OF_LIST128(0, __VA_ARGS__)
#endif

#define OF_XOR(lane, bits) ((lane) ^ (bits))
#define OF_NUMBERED(type) ((type){OF_LIST(OF_XOR, 0)})

// The most lanes in use at a row's end. Of four wide registers, the compiler then drops two there.
#define OF_END_LANES (OF_LANES * OF_WIDEST > 128 ? OF_LANES / 2 : OF_LANES)

// These move the first `bytes` of a vector of `size` bytes, and touch no memory beyond them.
#ifdef __AVX512F__
typedef char of_piece __attribute__((vector_size(64)));
// A comparison makes the mask with no branch. Only in a vector of more than two registers can `last` pass a
// byte.
#define OF_EIGHT(k) k, k + 1, k + 2, k + 3, k + 4, k + 5, k + 6, k + 7
OF_INLINE uint64_t of_piece_mask(int64_t left, size_t size) {
    const of_piece places = {OF_EIGHT(0),  OF_EIGHT(8),  OF_EIGHT(16), OF_EIGHT(24),
                             OF_EIGHT(32), OF_EIGHT(40), OF_EIGHT(48), OF_EIGHT(56)};
    const char last = (size > 128 ? of_most(of_least(left, 64), 0) : left) - 1;
    return __builtin_ia32_cmpb512_mask(places, last - (of_piece){0}, 2 /* at most */, -1);
}
#define OF_READ_PIECE(from, left) \
    __builtin_ia32_loaddquqi512_mask(from, (of_piece){0}, of_piece_mask(left, size))
#elif defined __AVX2__
// These masks are of whole words. Narrow elements may leave up to three bytes over.
typedef int of_piece __attribute__((vector_size(32)));
#define OF_READ_PIECE(from, left) of_read_words(from, left, width < 4)

OF_INLINE of_piece of_read_words(const void *from, int64_t left, int is_narrow) {
    const of_piece ends = {3, 7, 11, 15, 19, 23, 27, 31};
    const of_piece words = __builtin_ia32_maskloadd256(from, ends < (int)left);
    if (!is_narrow || left % 4 <= 0 || left > OF_REGISTER) return words;
    const int64_t places[] = {left & ~3, left - 1 - (left % 4 > 1), left - 1};
    int rest = 0;
    _Pragma("GCC unroll 3") for (int k = 0; k < 3; k++)
        rest |= ((const uint8_t *)from)[places[k]] << places[k] % 4 * 8;
    return words | (rest & (ends == (int)(left | 3)));
}
#endif

OF_INLINE void of_read(char *vector, size_t size, const char *from, int64_t bytes, int64_t width, int whole) {
#ifdef __AVX2__
    if (!whole) {
        OF_EACH_REGISTER(size) {
            const of_piece piece = OF_READ_PIECE((const void *)(from + at), bytes - (int64_t)at);
            OF_COPY_REGISTER(vector + at, &piece, size);
        }
        return;
    }
#endif
    __builtin_memcpy(vector, from, whole ? size : (size_t)bytes);
}

OF_INLINE void of_write(const char *vector, size_t size, char *to, int64_t bytes, int64_t width, int whole) {
    if (whole) return (void)__builtin_memcpy(to, vector, size);
#ifdef __AVX512F__
    OF_EACH_REGISTER(size) {
        of_piece piece = {0};
        OF_COPY_REGISTER(&piece, vector + at, size);
        __builtin_ia32_storedquqi512_mask((void *)(to + at), piece, of_piece_mask(bytes - (int64_t)at, size));
    }
#else
    // AMD's masked stores are slow. These branches go the same way for each row.
    _Pragma("GCC unroll 16") for (size_t part = 256; part >= (size_t)width;
                                  part /= 2) if (part <= size && bytes & part)
        __builtin_memcpy(to, vector, part),
        to += part, vector += part;
#endif
}

// In a row's loop, `first` is the index of a vector's first lane and `count` is how many lanes are in use.
// These values hold outside that loop, where all lanes are alike.
static const int64_t count __attribute__((unused)) = OF_LANES;

#define of_uniform(type, row)                            \
    ({                                                   \
        OF_ELEMENT(type) element;                        \
        __builtin_memcpy(&element, row, sizeof element); \
        of_const(type, element);                         \
    })
#define of_count(type, row) (of_uniform(type, row) + first + OF_NUMBERED(type))
#define of_load(type, row)                                                                           \
    ({                                                                                               \
        type loaded = {0};                                                                           \
        const int64_t width = sizeof loaded[0];                                                      \
        of_read((char *)&loaded, sizeof loaded, (row) + first * width, count * width, width, whole); \
        loaded;                                                                                      \
    })
#define of_store(row, value)                                                                                \
    do {                                                                                                    \
        const __typeof__(value) stored = value;                                                             \
        const int64_t width = sizeof stored[0];                                                             \
        of_write((const char *)&stored, sizeof stored, (row) + first * width, count * width, width, whole); \
    } while (0)

// A store of whole cache lines need not fetch them first. The empty statement keeps the address, and the test
// of it, out of the usual path.
#ifdef __AVX2__
#define of_stream(row, value)                                                                                \
    do {                                                                                                     \
        const __typeof__(value) streamed = value;                                                            \
        if (whole && sizeof streamed >= OF_LINE && __builtin_expect(way >= OF_STREAMED, 0)) {                \
            int64_t place = first;                                                                           \
            __asm__ volatile("" : "+r"(place));                                                              \
            if (of_write_past((const char *)&streamed, sizeof streamed, (row) + place * sizeof streamed[0])) \
                break;                                                                                       \
        }                                                                                                    \
        of_store(row, streamed);                                                                             \
    } while (0)

OF_INLINE int of_write_past(const char *vector, size_t size, char *to) {
    if ((uintptr_t)to % OF_LINE) return 0;
    OF_EACH_REGISTER(size) {
        of_piece piece;
        OF_COPY_REGISTER(&piece, vector + at, size);
        __asm__("vmovntps %1, %0" : "=m"(*(of_piece *)(to + at)) : "v"(piece));
    }
    return 1;
}
#else
#define of_stream of_store
#endif

// Into the second cache. `row` is null where nothing is to be fetched.
#define of_prefetch(type, row)                                                        \
    if (whole && __builtin_expect(!!(row), 0))                                        \
        _Pragma("GCC unroll 4") for (size_t at = 0; at < sizeof(type); at += OF_LINE) \
            __builtin_prefetch((row) + first * sizeof(OF_ELEMENT(type)) + at, 0, 2)

// For an operand that the block itself loads or stores, with `period` elements to a lane. Only Skylake asks.
#ifdef __AVX512F__
enum { OF_LOOK_AHEAD = 1536 };  // bytes
#define of_look_ahead(type, row, period)                                                        \
    if (whole && __builtin_expect(way == OF_PREFETCHED, 0))                                     \
        _Pragma("GCC unroll 16") for (size_t at = 0; at < period * sizeof(type); at += OF_LINE) \
            __builtin_prefetch((row) + first * period * sizeof(OF_ELEMENT(type)) + at + OF_LOOK_AHEAD)
#else
#define of_look_ahead(type, row, period)
#endif

OF_INLINE mask of_in_use(int64_t count) {
    const mask lanes = OF_NUMBERED(mask), possible = of_less_equal(lanes, of_const(mask, OF_END_LANES - 1));
    return count == OF_LANES ? ~(mask){0} : possible & of_less(lanes, of_const(mask, count));
}
#define of_trap(number, condition, value) \
    (faults |= (uint64_t)of_any((condition) & of_in_use(count)) << (number), value)

// The element of a buffer at each position; any element, or 0, for a position past its end.
// The address is 0 if this run does not need the buffer. Most often the positions are consecutive.
#define of_fetch(type, address, elements, positions)                                           \
    ({                                                                                         \
        const OF_ELEMENT(type) *const from = (const void *)(intptr_t)(address)[0];             \
        const u64 at = (u64)(positions), end = from ? (u64)(elements) : (u64){0};              \
        const mask apart = ~of_equal(at - OF_NUMBERED(u64), of_const(u64, at[0]));             \
        type fetched = {0};                                                                    \
        if (at[0] < end[0] && at[0] + count <= end[0] && !of_any(apart & of_in_use(count))) {  \
            const char *const run = (const char *)(from + at[0]);                              \
            of_read((char *)&fetched, sizeof fetched, run, count * sizeof *from, sizeof *from, \
                    count == OF_LANES);                                                        \
        } else if (end[0]) {                                                                   \
            const u64 inside = of_select(of_less(at, end), at, (u64){0});                      \
            fetched = OF_BY_LANE(fetched, from[inside[lane]]);                                 \
        }                                                                                      \
        fetched;                                                                               \
    })

// A row's total has a share in each lane. Each round combines the shares in pairs.
#define of_update(total, value) (total = whole ? (value) : of_select(of_in_use(count), value, total))
#define OF_FOLD_ROUND(fold, total, half)                                                              \
    if (half < OF_LANES) {                                                                            \
        typedef OF_PLAIN(total) shares;                                                               \
        const shares other = __builtin_shufflevector(total, total, OF_LIST(OF_XOR, half % OF_LANES)); \
        const shares peak = of_select(of_less(total, other), other, total);                           \
        const OF_SIGNED(total) is_nan = (other != other) & -(fold == OF_MAX);                         \
        total = fold == OF_SUM       ? total + other                                                  \
                : fold == OF_PRODUCT ? total * other                                                  \
                                     : (shares)((OF_SIGNED(total))peak | is_nan);                     \
    }
#define of_store_total(to, fold, total)                                                             \
    do {                                                                                            \
        OF_FOLD_ROUND(fold, total, 64)                                                              \
        OF_FOLD_ROUND(fold, total, 32) OF_FOLD_ROUND(fold, total, 16) OF_FOLD_ROUND(fold, total, 8) \
        OF_FOLD_ROUND(fold, total, 4) OF_FOLD_ROUND(fold, total, 2) OF_FOLD_ROUND(fold, total, 1)   \
        __builtin_memcpy(to, &total, sizeof total[0]);                                              \
    } while (0)

// The rows that a block takes together when it reduces columns.
enum { OF_BAND = 8 };

// A row's whole vectors go from `first` to `end`. They leave out `head` elements, and all from `tail` on.
typedef struct {
    int64_t first, end, step, head, tail;
} of_row;

// A long row's vectors are aligned to `anchor`, if there is one, whose elements have `width` bytes.
// The empty statement keeps that arithmetic out of a short row's way.
OF_INLINE of_row of_cut_row(int64_t n, const char *anchor, int64_t width, int backwards) {
    const int is_long = width && n >= 16 * OF_LANES;
    if (!is_long && !backwards) return (of_row){0, n & -OF_LANES, OF_LANES, 0, n & -OF_LANES};
    __asm__ volatile("");
    const int64_t head = is_long ? -(uintptr_t)anchor % OF_LINE / width % OF_LANES : 0;
    const int64_t tail = head + ((n - head) & -OF_LANES);
    return backwards ? (of_row){tail - OF_LANES, head - OF_LANES, -OF_LANES, head, tail}
                     : (of_row){head, tail, OF_LANES, head, tail};
}

// The statements run on a row's whole vectors, and then on the partial ones at its ends.
#define OF_FOR_EACH_VECTOR(n, anchor, width, backwards, ...)                            \
    const of_row cut = of_cut_row(n, anchor, width, backwards);                         \
    for (int64_t first = cut.first; first != cut.end; first += cut.step) {              \
        enum { whole = 1 };                                                             \
        __VA_ARGS__                                                                     \
    }                                                                                   \
    for (int64_t first = cut.tail, left = (n) - first, next = cut.head; left | next;) { \
        enum { whole = 0 };                                                             \
        const int is_cut = OF_END_LANES < OF_LANES && (uint64_t)left > OF_END_LANES;    \
        const int64_t count = is_cut ? OF_END_LANES : left;                             \
        if (count) { __VA_ARGS__ }                                                      \
        if (is_cut)                                                                     \
            first += count, left -= count;                                              \
        else                                                                            \
            first = 0, left = next, next = 0;                                           \
    }
