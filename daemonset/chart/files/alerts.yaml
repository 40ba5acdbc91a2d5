# A Prometheus rule file. The chart's PrometheusRule is made from it.
# It expects the labels job="csi-node-agent" and node, which the chart's PodMonitor adds.
groups:
  - name: csi-node-agent
    rules:
      - alert: CsiNodeAgentDown
        expr: up{job="csi-node-agent"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} does not answer, so nothing heals its mounts.
          runbook_url: docs/reference/reasons.md#agentdown

      - alert: CsiNodeAgentNotReady
        expr: min by (node, check) (csi_node_agent_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.node }} fails its {{ $labels.check }} check.
          runbook_url: docs/reference/reasons.md#agentnotready

      # A failing loop is tried every 5 seconds, and its liveness probe restarts the agent.
      - alert: CsiNodeAgentLoopFailing
        expr: sum by (node, loop) (increase(csi_node_agent_loop_failures_total[15m])) > 10
        labels: {severity: warning}
        annotations:
          summary: Loop {{ $labels.loop }} of the agent on {{ $labels.node }} keeps failing.
          runbook_url: docs/reference/reasons.md#loopfailing

      # 404, 409, 410 and 422 are part of normal work: lookups, lost races and expired watches.
      - alert: CsiNodeAgentApiRequestsFailing
        expr: sum by (node) (rate(csi_node_agent_api_requests_total{code=~"0|401|403|429|5.."}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: API requests from the agent on {{ $labels.node }} keep failing.
          runbook_url: docs/reference/reasons.md#apirequestsfailing

      - alert: CsiNodeAgentNodeStaysTainted
        expr: max by (node) (csi_node_agent_gate_tainted) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} has the storage taint, and takes no new pods."
          runbook_url: docs/reference/reasons.md#nodestaystainted

      - alert: CsiNodeAgentDriverNotReady
        expr: min by (node, driver) (csi_node_agent_driver_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: CSI driver {{ $labels.driver }} does not work on {{ $labels.node }}.
          runbook_url: docs/reference/reasons.md#drivernotready

      # The metric is 1 only while the driver's limit is below CSINode's.
      - alert: CsiNodeAgentVolumeLimitDrift
        expr: max by (node, driver) (csi_node_agent_driver_limit_drift) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The scheduler has an outdated limit for {{ $labels.driver }} on {{ $labels.node }}.
          runbook_url: docs/reference/reasons.md#volumelimitdrift

      - alert: CsiNodeAgentMountDown
        expr: max by (node, volume) (csi_node_agent_s3_daemon_state{state="down"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Volume {{ $labels.volume }} has no daemon on {{ $labels.node }}, so its pods get errors.
          runbook_url: docs/reference/reasons.md#mountdown

      - alert: CsiNodeAgentMountUnresponsive
        expr: max by (node, volume) (csi_node_agent_s3_daemon_state{state="unresponsive"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Volume {{ $labels.volume }} does not answer on {{ $labels.node }}.
          runbook_url: docs/reference/reasons.md#mountunresponsive

      - alert: CsiNodeAgentVolumeFailing
        expr: max by (node, volume) (csi_node_agent_s3_volume_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The store fails requests of volume {{ $labels.volume }} on {{ $labels.node }}.
          runbook_url: docs/reference/reasons.md#volumefailing

      # In these two, the second term is for a series that is above zero at its first scrape.
      - alert: CsiNodeAgentUploadsLost
        expr: >-
          sum by (node) (increase(csi_node_agent_s3_uploads_lost_total[15m]) > 0
          or (csi_node_agent_s3_uploads_lost_total > 0
          unless last_over_time(csi_node_agent_s3_uploads_lost_total[1d] offset 15m)))
        labels: {severity: critical}
        annotations:
          summary: Files that pods on {{ $labels.node }} were writing did not reach their bucket.
          runbook_url: docs/reference/reasons.md#openfileslost

      - alert: CsiNodeAgentWritersRefused
        expr: >-
          sum by (node, volume) (increase(csi_node_agent_s3_writers_refused_total[15m]) > 0
          or (csi_node_agent_s3_writers_refused_total > 0
          unless last_over_time(csi_node_agent_s3_writers_refused_total[1d] offset 15m)))
        labels: {severity: warning}
        annotations:
          summary: Volume {{ $labels.volume }} on {{ $labels.node }} has no memory for more writers.
          runbook_url: docs/reference/reasons.md#writerefused

      - alert: CsiNodeAgentDaemonCrashLooping
        expr: sum by (node, volume) (increase(csi_node_agent_s3_daemon_restarts_total[15m])) >= 3
        labels: {severity: warning}
        annotations:
          summary: The daemon of volume {{ $labels.volume }} keeps dying on {{ $labels.node }}.
          runbook_url: docs/reference/reasons.md#mountdaemondied

      - alert: CsiNodeAgentDaemonOutOfMemory
        expr: sum by (node) (increase(csi_node_agent_s3_daemon_deaths_total{cause="oom"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A daemon on {{ $labels.node }} ran out of memory, and lost any upload in flight.
          runbook_url: docs/reference/reasons.md#mountdaemonoomkilled

      - alert: CsiNodeAgentMountBudgetNearlyUsed
        expr: >-
          sum by (node) (csi_node_agent_s3_daemon_memory_bytes)
          / max by (node) (csi_node_agent_s3_budget_bytes) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Daemons on {{ $labels.node }} use {{ $value | humanizePercentage }} of their memory budget.
          runbook_url: docs/reference/reasons.md#mountbudgetnearlyused

      # kubelet retries about every two minutes at its slowest.
      - alert: CsiNodeAgentMountsFailing
        expr: >-
          sum by (node) (rate(csi_node_agent_csi_calls_total{method="NodePublishVolume", code!="OK"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: An S3 volume keeps failing to mount on {{ $labels.node }}.
          runbook_url: docs/reference/reasons.md#failedmount

      - alert: CsiNodeAgentPodNeedsRestart
        expr: max by (node) (csi_node_agent_findings{reason="PodNeedsRestart"}) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A pod on {{ $labels.node }} has a dead mount that could not be healed.
          runbook_url: docs/reference/reasons.md#podneedsrestart

      - alert: CsiNodeAgentUploadsPending
        expr: max by (node, volume) (csi_node_agent_s3_pending_seconds) > 900
        labels: {severity: critical}
        annotations:
          summary: Files of volume {{ $labels.volume }} are only on the disk of {{ $labels.node }}.
          runbook_url: docs/reference/reasons.md#uploadspending

      - alert: CsiNodeAgentVolumeStuck
        expr: >-
          max by (node, reason) (csi_node_agent_findings{reason=~"PodStuckTerminating|VolumeStillMounted|VolumeStillInUse|VolumeDriverDown|VolumeMarkedForDeletion|VolumeAttachedElsewhere|VolumeLimitExceeded|DuplicateVolumeHandle|AttachmentLeaked|AttachFailed|AttachStalled|DetachFailed|DetachStalled"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.node }} reports {{ $labels.reason }}. Run `csi-node-agent explain` there."
          runbook_url: docs/reference/reasons.md#{{ $labels.reason | toLower }}
