// The source of libmlx5.so.1 and libefa.so.1. Their functions are in the libibverbs.so.1 that they
// need, so they only have to define the symbol versions.
