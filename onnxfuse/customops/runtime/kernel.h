// What generated code, the runtime and a kernel's callers agree on. library.py mirrors the public part.
#pragma once

#include <stddef.h>
#include <stdint.h>

#ifdef _WIN32
#define OF_EXPORT __declspec(dllexport)
#else
#define OF_EXPORT __attribute__((visibility("default")))
#endif

enum {
    OF_MAX_RANK = 12,
    OF_MAX_INPUTS = 32,
    OF_MAX_OPERANDS = 80,
    OF_MAX_STORES = 16,
    OF_MAX_ISAS = 3,
    OF_LINE = 64,  // the bytes in a line of a CPU's cache
};

typedef struct of_kernel of_kernel;
typedef struct of_call of_call;

typedef struct {
    void *data;
    const int64_t *shape;
    size_t rank;
} of_tensor;

// One run of one kernel. The caller sets the fields down to `isa`, and zeroes the rest.
struct of_call {
    const of_kernel *kernel;
    const of_tensor *inputs;
    // Memory for an output. Sets `failed` if there is none.
    void *(*allocate)(of_call *call, size_t output, const int64_t *shape, size_t rank);
    // Scratch memory where the tensors are, which the caller frees after the run. Sets `failed` if there is
    // none.
    void *(*reserve)(of_call *call, size_t bytes);
    // Runs task(argument, k) for each k below `count`, on any threads, and waits for them all.
    void (*parallel)(of_call *call, void (*task)(void *, size_t), void *argument, size_t count);
    void *stream;     // the CUDA stream, if `on_cuda`
    int64_t grain;    // the least work, in float32 additions, that is worth handing to another thread
    int32_t on_cuda;  // whether the tensors are in a GPU's memory; then nothing waits for the results
    int32_t isa;      // at most onnxfuse_isa()
    int32_t failed;
    int32_t step;  // the step of the body that failed
    void *scratch;
    char message[128];
};

// The kernel with this op type, or null.
OF_EXPORT const of_kernel *onnxfuse_find(const char *name);
// Returns 0, or else sets `step` and `message`.
OF_EXPORT int onnxfuse_run(of_call *call);
// The best instruction set that this CPU has; each below it is usable too.
OF_EXPORT int onnxfuse_isa(void);
// Whether the kernels have CUDA code.
OF_EXPORT int onnxfuse_has_cuda(void);
// The domain of the model that the library was built for.
OF_EXPORT const char *onnxfuse_domain(void);

// How a block deals with memory that is far from the core.
typedef enum {
    OF_PLAINLY,
    OF_PREFETCHED,  // it asks for what lies a little way on in its large operands
    OF_STREAMED,    // its results go past the caches
    OF_BACKWARDS,   // so they do, and it takes each row backwards
} of_way;

// Computes `rows` rows of `n` elements. An operand is dense along a row, or uniform where the variant says
// so, and `strides` are the bytes from one row to the next. Returns a bit for each error that it met.
typedef uint64_t (*of_block)(char *const *data, const int64_t *strides, int64_t rows, int64_t n, of_way way);

typedef struct {
    int architecture, is_ptx;
    const void *data;
} of_image;

typedef struct of_module of_module;

typedef struct {
    int (*prologue)(of_call *call);
    const of_image *images;  // in order of preference, and then one without data
    size_t count;
    const char *const *entries;  // the names of the global functions, in order of nest and variant
    of_module *loaded;
} of_cuda;

struct of_kernel {
    const char *name;
    size_t inputs, outputs;
    const uint8_t *types;  // ONNX's numbers, for the inputs and then the outputs
    uint32_t on_host;      // a bit for each input that the prologue reads
    // How many outputs may have an input's memory, if it has the same size; and which.
    size_t (*in_place)(int **inputs, int **outputs);
    int (*prologue)(of_call *call);
    const of_block *blocks[OF_MAX_ISAS];  // for each pass, the general variant and the expected one
    of_cuda *cuda;                        // null in a library for the CPU alone
};

// Generated for each library. The list of kernels ends with one that has no name.
extern const of_kernel of_kernels[];
extern const char of_domain[];

// An operand of a nest. The loads come first, and then the stores.
typedef struct {
    uint8_t width;       // bytes in an element
    uint8_t is_index;    // whether its elements are their own positions, with no memory behind them
    uint8_t is_private;  // whether the prologue has left it to of_run to find memory for it
    uint8_t is_scalar;   // whether it is a load that has no axes, which every variant makes just once
    uint8_t fold;        // for a store that reduces, one of folds.h's
    uint8_t is_real;     // for such a store, whether it is of floats
    uint8_t dense;       // on CUDA, whether it is expected to have the nest's own shape and order
    uint8_t across;      // on CUDA, whether it can be transposed through shared memory
    int8_t source;       // the store that a load reads back, or the load that a store copies; or else -1
    // On a CPU, the expected variant takes it to start `place` elements after the operand that is `leader`
    // further on. With a `period`, that many take turns in memory, and the variant moves them all as one.
    // An index with a period counts up along each row, and the variant loads only its first value.
    int8_t leader, place, period;
    uint16_t uniform;  // a bit for each pass whose expected variant loads it once for each row
    uint16_t ahead;    // a bit for each pass that prefetches it
    uint16_t feeds;    // a bit for each store that needs it
    uint64_t traps;    // for a store, a bit for each error that may occur on the way to it
} of_role;

typedef struct {
    unsigned stores;  // a bit for each
    int once;         // whether it has one element for each row that the nest reduces
    int work;
} of_pass;

typedef struct {
    int step;
    const char *message;
} of_error;

typedef struct {
    int first;  // the number of its first block, or of its first CUDA entry
    int rank, loads, stores, passes;
    int reduces_rows;  // whether the expected variants reduce each row, and not each column
    int lanes, depth;  // the elements in a CUDA thread's pack, and how much of each operand it holds at once
    const of_role *roles;
    const of_pass *pass;
    const of_error *errors;
} of_nest;

typedef struct {
    int64_t start;           // the address of the first element, or an index's first value
    const int64_t *strides;  // in elements
    const int64_t *shape;    // of a store
} of_operand;

// A run of a nest with its real sizes: axes of size 1 dropped, contiguous ones merged, and the innermost
// first. Two axes are always filled in. An operand that the `wanted` stores do not need is all zeros.
typedef struct {
    const of_nest *nest;
    unsigned wanted, reduced;  // a bit for each store, and for each axis
    int together;              // whether this one run does the whole nest
    int rank, operands;
    int64_t rows, length;  // the products of the sizes that are kept, and of those that are reduced
    int64_t sizes[OF_MAX_RANK];
    int64_t start[OF_MAX_OPERANDS];
    int64_t strides[OF_MAX_OPERANDS][OF_MAX_RANK];
} of_loop;

int of_fail(of_call *call, int step, const char *format, ...) __attribute__((cold, format(printf, 3, 4)));
int of_wrong_rank(of_call *call, size_t input, size_t rank, int step) __attribute__((cold));
int64_t of_scratch(of_call *call, int64_t count, int64_t width);
// `facts` are the old sizes, the old strides and the new sizes. Axis -1 asks whether new strides exist.
int64_t of_restride(int axis, int rank, int new_rank, const int64_t *facts);
void of_run(of_call *call, const of_nest *nest, of_operand *operands);
// These return 0, having done nothing, if the passes would be better run one at a time.
int of_run_on_cpu(of_call *call, of_loop *loop);
int of_run_on_cuda(of_call *call, of_loop *loop);
// Moves an axis to a place further in.
void of_move_axis(of_loop *loop, int from, int to);
// The axis along which an operand is contiguous, if that is not the innermost; or else 0.
int of_across(const of_loop *loop, int operand);

static inline int64_t of_least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t of_most(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t of_parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

// Opens the CUDA driver and, if the thread has a context, loads the kernel's code there. Returns `failed`.
int of_prepare_cuda(of_call *call);
void of_launch(of_call *call, int entry, int blocks, int threads, void *parameter);

static inline int of_has_rank(of_call *call, size_t input, size_t rank, int step) {
    return call->inputs[input].rank == rank || !of_wrong_rank(call, input, rank, step);
}
