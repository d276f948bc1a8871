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
    OF_MAX_OPERANDS = 160,  // each input twice, a scratch buffer for each node, and the stores
    OF_MAX_ISAS = 3,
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
    // Runs task(argument, k) for each k below `count`, on any threads, and waits for them all.
    void (*parallel)(of_call *call, void (*task)(void *, size_t), void *argument, size_t count);
    void *stream;   // the CUDA stream, if `on_cuda`
    int64_t grain;  // the least work, in float32 additions, that is worth handing to another thread
    int32_t on_cuda;  // whether the tensors are in a GPU's memory; then nothing waits for the results
    int32_t isa;    // at most onnxfuse_isa()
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

// Computes `rows` rows of `n` elements. An operand is dense along a row, or uniform where the variant says
// so, and `strides` are the bytes from one row to the next. Returns a bit for each step that trapped.
typedef uint64_t (*of_block)(char *const *data, const int64_t *strides, int64_t rows, int64_t n);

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
    int (*prologue)(of_call *call);
    const of_block *blocks[OF_MAX_ISAS];  // for each nest, the expected variant and the general one
    of_cuda *cuda;                        // null in a library for the CPU alone
};

// Generated for each library. The list of kernels ends with one that has no name.
extern const of_kernel of_kernels[];
extern const char of_domain[];

typedef struct {
    uint8_t width;    // bytes in an element
    uint8_t uniform;  // whether the expected variant loads it once for each row
    uint8_t dense;    // whether it is expected to have the nest's own shape
    uint16_t feeds;   // for a load, a bit for each store that needs it
    uint64_t traps;   // for a store, a bit for each step that may trap on the way to it
} of_role;

typedef struct {
    int number, rank, loads, stores, work;
    int depth;  // how many packs a CUDA thread holds at once
    const of_role *roles;
    const char *const *errors;  // by step
} of_nest;

typedef struct {
    void *data;
    const int64_t *axes;  // for each axis of the nest: a load's stride in elements, or a store's size
} of_operand;

// A nest with its real sizes: axes of size 1 dropped, contiguous ones merged, and the innermost first.
// Two axes are always filled in. An operand without data is one that this pass does not need.
typedef struct {
    const of_nest *nest;
    int rank, operands;
    int64_t total;
    int64_t sizes[OF_MAX_RANK];
    char *data[OF_MAX_OPERANDS];
    int64_t strides[OF_MAX_RANK][OF_MAX_OPERANDS];  // in bytes
} of_loop;

int of_fail(of_call *call, int step, const char *format, ...) __attribute__((cold, format(printf, 3, 4)));
int of_wrong_rank(of_call *call, size_t input, size_t rank, int step) __attribute__((cold));
void *of_scratch(of_call *call, int64_t count, int64_t width);
void of_run(of_call *call, const of_nest *nest, const of_operand *operands);
uint64_t of_run_on_cpu(of_call *call, const of_loop *loop);
void of_run_on_cuda(of_call *call, const of_loop *loop);
// After how many elements an operand repeats itself; 0 if it is dense.
int64_t of_period(const of_loop *loop, int operand);

// Opens the CUDA driver and, if the thread has a context, loads the kernel's code there. Returns `failed`.
int of_prepare_cuda(of_call *call);
// The grid has at most this many blocks; a kernel loops over the rest of its work.
void of_launch(of_call *call, int entry, int64_t blocks, int threads, void *parameter);

static inline int of_has_rank(of_call *call, size_t input, size_t rank, int step) {
    return call->inputs[input].rank == rank || !of_wrong_rank(call, input, rank, step);
}
