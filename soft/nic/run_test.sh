#!/bin/sh
# Bazel's --run_under for `ci/test --nic`. Each test has a fabric of its own.
exec tools/fenceline exec --nic "$FENCELINE_NIC" --fabric "test-$$" -- "$@"
