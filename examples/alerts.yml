groups:
  - name: fenceline
    rules:
      - alert: FencelineGone # With your job's name. The others are silent then.
        expr: up{job="fenceline"} == 0
        for: 1m
      - alert: FencelinePeerDown
        expr: fenceline_peer_down == 1
        for: 1m
      - alert: FencelinePeerFailing # One peer: its machine, or the path to it.
        expr: increase(fenceline_peer_errors_total[5m]) > 10
      - alert: FencelineRailFailing # One rail: its NIC, cable or switch port.
        expr: increase(fenceline_rail_errors_total[5m]) > 10
      - alert: FencelineMemoryHeld # A fence does not end, so buffers do not come back.
        expr: rate(fenceline_peer_quarantine_seconds_total[1m]) > 0.9
        for: 1m
      - alert: FencelineCheckpointFailed
        expr: increase(fenceline_checkpoints_failed_total[10m]) > 0
      - alert: FencelineCheckpointsLate # Give it three of your intervals.
        expr: time() - fenceline_checkpoint_last_timestamp_seconds > 3600
