# Prometheus's rules for `kpx-trace watch`. The manual's page on watching explains them.
groups:
  - name: kpx
    rules:
      - alert: KpxJobStuck
        expr: max by (job_id, user) (kpx_job_stuck) == 1
        labels:
          severity: warning
        annotations:
          summary: "Job {{ $labels.job_id }} of {{ $labels.user }} has stopped making progress."
          description: "`kpx-trace report DIR/{{ $labels.job_id }}` says who waits for whom."

      # Hosts that share no folder cannot join their answers, so this adds them up. It waits
      # for longer, as it cannot tell a deadlock from one long transfer.
      - alert: KpxJobOnlyWaits
        expr: |
          sum by (job_id, user) (kpx_job_waiting_ranks) == max by (job_id, user) (kpx_job_ranks)
          unless max by (job_id, user) (kpx_job_stuck) == 1
        for: 4m
        labels:
          severity: warning
        annotations:
          summary: "Every rank of job {{ $labels.job_id }} of {{ $labels.user }} has only waited for minutes."
          description: "`kpx-trace stuck --slurm-job {{ $labels.job_id }}` says who waits for whom."

      - alert: KpxJobInefficient
        expr: |
          sum by (job_id, user) (rate(kpx_job_time_seconds_total{part="compute"}[30m]))
          / sum by (job_id, user) (rate(kpx_job_time_seconds_total[30m])) < 0.3
          and sum by (job_id, user) (rate(kpx_job_time_seconds_total[30m])) > 8
          unless max by (job_id, user) (kpx_job_stuck) == 1
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "Job {{ $labels.job_id }} of {{ $labels.user }} works for only {{ $value | humanizePercentage }} of its time."

      - alert: KpxNotRecording
        expr: min by (instance) (kpx_job_recorded) == 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot write its jobs' recordings; its disk may be full."
