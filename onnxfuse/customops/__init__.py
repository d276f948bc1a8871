"""Source in, library out: the runtime, the toolchain, the cache, and calling a library from Python."""
