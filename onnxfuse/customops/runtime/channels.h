// Loads and stores of up to four channels that take turns in a row, as shuffles of whole vectors.
#pragma once

#include "rows.h"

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
