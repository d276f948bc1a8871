// The primitives on single elements: all that a prologue needs, and most of what a CUDA thread does.
#pragma once

#ifdef __CUDACC_RTC__  // which has no standard headers
typedef long long int64_t;
typedef unsigned long long uint64_t;
#else
#include <stdbool.h>
#include <stdint.h>
#endif

typedef bool mask;
typedef float f32;
typedef double f64;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef int64_t i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef uint64_t u64;

#define OF_TRUE 1
#define of_const(type, number) ((type)(number))
#define of_convert(type, a) ((type)(a))

// Unsigned arithmetic wraps around. The variable that takes the result cuts it to its own width.
#define of_add(a, b) ((u64)(a) + (u64)(b))
#define of_sub(a, b) ((u64)(a) - (u64)(b))
#define of_mul(a, b) ((u64)(a) * (u64)(b))
#define of_neg(a) (0 - (u64)(a))
#define of_shl(a, b) ((u64)(a) << (b))
#define of_quotient(a, b) ((a) / (b))

#define of_not(a) (!(a))
#define of_less(a, b) ((a) < (b))
#define of_less_equal(a, b) ((a) <= (b))
#define of_equal(a, b) ((a) == (b))
#define of_select(condition, a, b) ((condition) ? (a) : (b))
