// Loads and stores of up to four channels that take turns in a row, as shuffles of whole vectors.
#pragma once

#include "rows.h"

// index(lane, ...) for each lane, as the constants that a shuffle takes.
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

// A vector of each of `period` channels takes that many parts of the row. This moves `first` and `count` to
// one.
#define OF_IN_PART(period, part, ...)                                                                    \
    ({                                                                                                   \
        const int64_t start = first * period + part * OF_LANES, left = count * period - part * OF_LANES; \
        const int64_t first = start, count = of_most(of_least(left, OF_LANES), 0);                       \
        __VA_ARGS__;                                                                                     \
    })
#define OF_PART(type, row, period, part) \
    (part < period ? OF_IN_PART(period, part, of_load(type, row)) : (type){0})
#define OF_PARTED(lane, period, place) ((lane) * period + place)
#define OF_JOINED(lane, period, part) \
    ((lane + part * OF_LANES) % period * OF_LANES + (lane + part * OF_LANES) / period)
#define OF_PAIR(a, b) __builtin_shufflevector(a, b, OF_LIST(OF_PARTED, 1, 0), OF_LIST(OF_PARTED, 1, OF_LANES))
#define of_load_channel(type, row, period, place)                                                  \
    __builtin_shufflevector(OF_PAIR(OF_PART(type, row, period, 0), OF_PART(type, row, period, 1)), \
                            OF_PAIR(OF_PART(type, row, period, 2), OF_PART(type, row, period, 3)), \
                            OF_LIST(OF_PARTED, period, place))
#define of_store_part(row, period, part, a, b, c, d)                                \
    OF_IN_PART(period, part,                                                        \
               of_stream(row, __builtin_shufflevector(OF_PAIR(a, b), OF_PAIR(c, d), \
                                                      OF_LIST(OF_JOINED, period, part))))
