// How partial totals combine, on any back end. folds.py says how an element joins one.
#pragma once

enum { OF_SUM = 1, OF_PRODUCT, OF_MAX, OF_PEAK };

// A maximum takes on a NaN by a subtraction, since a choice would become a branch that is hard to predict.
// Integers are int64, and wrap around: through -fwrapv on a CPU, and through an unsigned type on a GPU.
#define OF_COMBINE(fold, a, b)                  \
    ((fold) == OF_SUM       ? (a) + (b)         \
     : (fold) == OF_PRODUCT ? (a) * (b)         \
     : (fold) == OF_PEAK    ? ((a) < (b) ? (b) : (a)) \
                            : ((a) < (b) ? (b) : (a)) - ((b) != (b) ? (b) : 0))
