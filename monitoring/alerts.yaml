# Every server reports the whole cluster, so these take the highest value, or for a heartbeat the lowest.
groups:
  - name: drover
    rules:
      - alert: DroverServerDown
        expr: up{job="drover-servers"} == 0 or drover_store_in_touch == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} is down, or cut off from its store"}
      - alert: DroverNoLeader
        expr: max(drover_controllers_leading) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No server runs the controllers, so nothing is placed or replaced"}
      - alert: DroverAllocationPending
        expr: max(drover_oldest_pending_allocation_seconds) > 240
        labels: {severity: warning}
        annotations: {summary: "An allocation has been pending for four minutes; see drover why"}
      - alert: DroverAgentLags
        expr: max by (node) (drover_agent_lag_seconds) > 30
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.node }} does not take up its work; see drover debug {{ $labels.node }}"}
      - alert: DroverNodesUnwell
        expr: max by (condition) (drover_nodes{condition=~"NotReady|DiskPressure|Exhausted"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} nodes have {{ $labels.condition }}; see drover get nodes"}
      - alert: DroverSlotsUnplaced
        expr: max by (namespace) (drover_unplaced_slots) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Slots of the namespace {{ $labels.namespace }} find no node; see drover why"}
      - alert: DroverJobsFailing
        expr: max by (namespace) (drover_failing_jobs) > 0
        labels: {severity: warning}
        annotations: {summary: "Jobs of the namespace {{ $labels.namespace }} have failed; see drover get jobs"}
      - alert: DroverStoreSlow
        expr: histogram_quantile(0.99, rate(drover_store_commit_seconds_bucket[5m])) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Commits of {{ $labels.instance }} take over 250 ms"}
      - alert: DroverTaskNearItsMemory
        expr: drover_task_memory_bytes / drover_task_reserved_memory_bytes > 0.9
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.drover_job }}/{{ $labels.task }} on {{ $labels.instance }} uses over 90% of its memory"}
