#!/usr/bin/env bash
# Bazel's --run_under, for `ci/test --rxe`. It hands one test to the guest that ci/test has booted,
# and passes on its output and exit status. The guest reads the names of scripts from the file
# `jobs`, and all that it prints goes to the file `output`.
set -euo pipefail
folder=$FENCELINE_RXE_FOLDER
job=$(mktemp "$folder/job.XXXXXX")
{
  export -p
  # The test's files go to the guest's own memory, and its report must reach ours before its end.
  cat <<'JOB'
TMPDIR=$(mktemp -d -p /dev/tmp)
export TMPDIR TEST_TMPDIR=$TMPDIR PATH=$PATH:/usr/sbin:/sbin
JOB
  echo "cd ${PWD@Q} && timeout -s KILL $TEST_TIMEOUT ${*@Q} </dev/null"
  cat <<'JOB'
status=$?
rm -rf "$TMPDIR"
sync
echo "$0 ended with $status"
JOB
} >"$job"

earlier=$(wc -c <"$folder/output")
echo "$job" >>"$folder/jobs"
while IFS= read -r line; do
  [[ $line != *"$job ended with "* ]] || exit "${line##* }"
  printf '%s\n' "$line"
done < <(tail -c "+$((earlier + 1))" -f --pid="$FENCELINE_RXE_PID" "$folder/output")
echo "error: the guest has ended. Its last words:" >&2
tail -n 70 "$folder/output" >&2
exit 125
