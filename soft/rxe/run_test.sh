#!/usr/bin/env bash
# Bazel's --run_under, for `ci/test --rxe`. The test's files go to the guest's own memory.
exec "$(dirname "$(realpath "$0")")/../../ci/with-rxe" --vm env TEST_TMPDIR=/dev/tmp "$@"
