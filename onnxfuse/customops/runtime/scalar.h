// The primitives that sizes are computed with, for one element at a time.
#pragma once

#include "kernel.h"

typedef int64_t i64;
typedef _Bool mask;

#define OF_TRUE 1
#define of_const(type, number) ((type)(number))
#define of_equal(a, b) ((a) == (b))
#define of_select(condition, a, b) ((condition) ? (a) : (b))
#define of_mul(a, b) ((uint64_t)(a) * (uint64_t)(b))
#define of_broadcast(a, b) ((a) == 1 ? (b) : (a))
