"""One group in, source text out: the op table, the IR, lowering, scheduling and each back end."""
