// Runs kernels on tensors from stdin, for builds that Python cannot load: sanitised, or for another CPU.
// Every number is an int64. A request is: kernel, isa or -1 for CUDA, then for each input its rank, shape, bytes and data.
// A reply is each output's rank and shape, then each one's data.

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "kernel.h"

static const int WIDTHS[] = {0, 4, 1, 1, 2, 2, 4, 8, 0, 1, 2, 8, 4, 8, 0, 0, 2};

static struct {
    void *data;
    size_t bytes;
} held[1024];
static size_t holding;

// One byte past the end is an error: to the sanitiser, or else to the page that follows.
#ifdef __SANITIZE_ADDRESS__
#define take malloc
#define give_back(data, bytes) free(data)
#else
enum { PAGE = 65536 };
static size_t pages(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

static void *take(size_t bytes) {
    char *start = mmap(NULL, pages(bytes) + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + pages(bytes), PAGE, PROT_NONE);
    return start + pages(bytes) - bytes;
}

static void give_back(char *data, size_t bytes) { munmap(data + bytes - pages(bytes), pages(bytes) + PAGE); }
#endif

static void *hold(size_t bytes) {
    held[holding].bytes = bytes;
    return held[holding++].data = take(bytes);
}

static void *receive(void *data, size_t bytes) {
    if (fread(data, 1, bytes, stdin) != bytes) exit(0);
    return data;
}

static int64_t number(void) { return *(int64_t *)receive(&(int64_t){0}, 8); }
static void reply(int64_t value) { fwrite(&value, 8, 1, stdout); }

static void *allocate(of_call *call, size_t output, const int64_t *shape, size_t rank) {
    size_t bytes = WIDTHS[call->kernel->types[call->kernel->inputs + output]];
    reply(rank);
    for (size_t axis = 0; axis < rank; axis++) reply(shape[axis]), bytes *= shape[axis];
    return hold(bytes);
}

static void *reserve(of_call *call, size_t bytes) { return hold(bytes); }

static void backwards(of_call *call, void (*task)(void *, size_t), void *argument, size_t count) {
    while (count) task(argument, --count);
}

int main(void) {
    for (;;) {
        of_tensor inputs[OF_MAX_INPUTS];
        of_call call = {&of_kernels[number()], inputs, allocate, reserve, backwards, .grain = 2000};
        call.isa = number();
        call.on_cuda = call.isa < 0;
        call.stream = &(int){0};  // to the stand-in driver, a stream of its first GPU
        for (size_t k = 0; k < call.kernel->inputs; k++) {
            inputs[k].rank = number();
            inputs[k].shape = receive(hold(8 * inputs[k].rank), 8 * inputs[k].rank);
            const size_t bytes = number();
            inputs[k].data = receive(hold(bytes), bytes);
        }
        const size_t first_output = holding;
        if (onnxfuse_run(&call)) return fputs(call.message, stderr), 1;
        for (size_t k = first_output; k < first_output + call.kernel->outputs; k++)
            fwrite(held[k].data, 1, held[k].bytes, stdout);
        fflush(stdout);
        while (holding) holding--, give_back(held[holding].data, held[holding].bytes);
    }
}
