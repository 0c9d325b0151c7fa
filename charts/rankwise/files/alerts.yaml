groups:
  - name: rankwise
    rules:
      - alert: RankwiseHasNoLeader
        expr: absent(rankwise_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No Rankwise operator is at work, so jobs get no new pods and no status.
      - alert: RankwiseIsBehind
        expr: sum(rankwise_work_queue_depth) > 100
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 100 jobs are waiting for the Rankwise operator.
      - alert: RankwiseApiErrors
        # A 409 is routine. A 403 is mostly a tenant's quota, which the job's status names.
        expr: sum(rate(rankwise_api_errors_total{code=~"none|401|429|5.."}[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The Rankwise operator's requests to the API server keep failing.
      - alert: TrainingJobStalled
        expr: max by (namespace, name) (rankwise_job_stalled) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} has made no progress for 30 minutes."
      - alert: TrainingJobSlow
        expr: max by (namespace, name) (rankwise_job_slow_ranks) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A slow rank holds up {{ $labels.namespace }}/{{ $labels.name }}. Its status names the machine."
      - alert: TrainingMetricNotFinite
        expr: max by (namespace, name) (rankwise_job_not_finite_metrics) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.name }} trains on with a metric that is NaN or infinite."
      - alert: TrainingGpuFault
        expr: sum by (namespace) (increase(rankwise_restarts_total{cause="GpuFault"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A job in {{ $labels.namespace }} met a faulty GPU. Its status names the machine."
