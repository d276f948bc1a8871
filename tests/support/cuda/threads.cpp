// Runs a grid on the host: one block at a time, its threads as fibers that switch at barriers. x86-64 only.

#include <stdio.h>
#include <stdlib.h>

#include "shim.h"

shim_index threadIdx, blockIdx, blockDim, gridDim;

// Saves the registers that a callee must keep, and goes on from another stack.
extern "C" void shim_switch(void **save, void *resume);
asm(".text\nshim_switch:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n");

namespace {

enum { MOST = 1024, WARP = 32, STACK_WORDS = 16 * 1024 };
enum state { READY, AT_BARRIER, AT_SHUFFLE, DONE };

struct fiber {
    void *resume;
    state now;
    uint64_t offered, received;
    unsigned source;
} fibers[MOST];

alignas(16) void *stacks[MOST][STACK_WORDS];
void *scheduler, *parameter;
void (*kernel)(void *);

void pause(state why) {
    fibers[threadIdx.x].now = why;
    shim_switch(&fibers[threadIdx.x].resume, scheduler);
}

void start() {
    kernel(parameter);
    pause(DONE);
}

// Runs a warp until each thread has ended or is at a barrier. The last lane goes first, to show races.
void run_warp(unsigned first) {
    for (;;) {
        unsigned shuffling = 0;
        for (threadIdx.x = first + WARP; threadIdx.x-- > first;) {
            if (fibers[threadIdx.x].now == READY) shim_switch(&scheduler, fibers[threadIdx.x].resume);
            shuffling += fibers[threadIdx.x].now == AT_SHUFFLE;
        }
        if (!shuffling) return;
        if (shuffling < WARP) fputs("only part of a warp reached a shuffle\n", stderr), abort();
        for (fiber *lane = fibers + first; lane < fibers + first + WARP; lane++)
            lane->received = fibers[first + lane->source].offered, lane->now = READY;
    }
}

void run_block() {
    for (unsigned k = 0; k < blockDim.x; k++) {
        stacks[k][STACK_WORDS - 2] = (void *)start;
        fibers[k] = {&stacks[k][STACK_WORDS - 8], READY};
    }
    for (;;) {
        for (unsigned first = blockDim.x; first;) run_warp(first -= WARP);
        unsigned waiting = 0;
        for (unsigned k = 0; k < blockDim.x; k++)
            if (fibers[k].now == AT_BARRIER) waiting++, fibers[k].now = READY;
        if (!waiting) return;
        if (waiting < blockDim.x) fputs("only part of a block reached a barrier\n", stderr), abort();
    }
}

}  // namespace

void __syncthreads() { pause(AT_BARRIER); }

uint64_t shim_exchange(uint64_t value, unsigned lane) {
    fiber &self = fibers[threadIdx.x];
    self.offered = value, self.source = lane;
    pause(AT_SHUFFLE);
    return self.received;
}

void shim_launch(void (*entry)(void *), unsigned blocks, unsigned threads, void *argument) {
    kernel = entry, parameter = argument, gridDim.x = blocks, blockDim.x = threads;
    for (blockIdx.x = blocks; blockIdx.x--;) run_block();
}
