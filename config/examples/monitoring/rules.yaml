# Prometheus rules for the metrics of `berth metrics`. To test: promtool test rules rules.test.yaml
groups:
  - name: berth
    rules:
      # The CPUs' worth of time that others took on a container's reserved CPUs.
      - record: berth:reserved_cpus_others:rate5m
        expr: >-
          clamp_min(
            sum without (cpu) (rate(berth_node_cpu_busy_seconds_total[5m]))
            - rate(berth_cpu_seconds_total[5m]), 0)

      - alert: BerthReservedCpusDisturbed
        expr: berth:reserved_cpus_others:rate5m / berth_cpus > 0.05
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Others run on the reserved CPUs of {{ or $labels.name $labels.id }}; berth doctor names them.

      - alert: BerthContainersWithoutCpus
        expr: berth_unmet_containers > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Containers on {{ $labels.instance }} asked for CPUs and have none; berth ps says why.

      - alert: BerthRequestsRefused
        expr: increase(berth_refusals_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Requests for CPUs on {{ $labels.instance }} were refused; berth events says why.

      - alert: BerthNoCpusFree
        expr: berth_node_reservable_cpus == 0
        for: 30m
        labels:
          severity: info
        annotations:
          summary: No CPU of {{ $labels.instance }} can be reserved; berth cores shows who has them.

      - alert: BerthOutputDropped
        expr: increase(berth_output_dropped_bytes_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: Output of {{ or $labels.name $labels.id }} was dropped for lack of room.
