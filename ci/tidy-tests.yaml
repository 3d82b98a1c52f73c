# For tests. The analyzer spends its time on the paths through googletest's macros, and a test may
# use an object after a move in order to check what that does.
# const-correctness misses changes that are made inside those macros.
InheritParentConfig: true
Checks: >
  -clang-analyzer-*, -bugprone-use-after-move, -performance-unnecessary-value-param,
  -performance-inefficient-vector-operation, -misc-const-correctness
