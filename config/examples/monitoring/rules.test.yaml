# Each alert of rules.yaml fires for the host "bad", and not for the host "good".
rule_files: [rules.yaml]
evaluation_interval: 1m

tests:
  - input_series:
      - series: berth_node_cpu_busy_seconds_total{instance="bad", id="3f9c", name="db", cpu="2"}
        values: 0+60x30
      - series: berth_node_cpu_busy_seconds_total{instance="bad", id="3f9c", name="db", cpu="3"}
        values: 0+30x30
      - series: berth_cpu_seconds_total{instance="bad", id="3f9c", name="db"}
        values: 0+60x30
      - series: berth_node_cpu_busy_seconds_total{instance="good", id="db", cpu="2"}
        values: 0+60x30
      - series: berth_cpu_seconds_total{instance="good", id="db"}
        values: 0+59x30
      - {series: 'berth_cpus{instance="bad", id="3f9c", name="db"}', values: 2x30}
      - {series: 'berth_cpus{instance="good", id="db"}', values: 1x30}
    alert_rule_test:
      - {alertname: BerthReservedCpusDisturbed, eval_time: 5m}
      - alertname: BerthReservedCpusDisturbed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: bad, id: 3f9c, name: db, severity: warning}
            exp_annotations:
              summary: Others run on the reserved CPUs of db; berth doctor names them.

  - input_series:
      - {series: 'berth_unmet_containers{instance="bad"}', values: 1x30}
      - {series: 'berth_unmet_containers{instance="good"}', values: 1x3 0x26}
    alert_rule_test:
      - alertname: BerthContainersWithoutCpus
        eval_time: 15m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Containers on bad asked for CPUs and have none; berth ps says why.

  # The counter of "good" starts again, as after a reboot.
  - input_series:
      - {series: 'berth_refusals_total{instance="bad"}', values: 0x5 1x40}
      - {series: 'berth_refusals_total{instance="good"}', values: 7x5 0x40}
    alert_rule_test:
      - alertname: BerthRequestsRefused
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, severity: warning}
            exp_annotations:
              summary: Requests for CPUs on bad were refused; berth events says why.
      - {alertname: BerthRequestsRefused, eval_time: 30m}

  - input_series:
      - {series: 'berth_node_reservable_cpus{instance="bad"}', values: 0x40}
      - {series: 'berth_node_reservable_cpus{instance="good"}', values: 0x20 1x20}
    alert_rule_test:
      - alertname: BerthNoCpusFree
        eval_time: 35m
        exp_alerts:
          - exp_labels: {instance: bad, severity: info}
            exp_annotations:
              summary: No CPU of bad can be reserved; berth cores shows who has them.

  - input_series:
      - {series: 'berth_output_dropped_bytes_total{instance="bad", id="web"}', values: 0+100x20}
      - {series: 'berth_output_dropped_bytes_total{instance="good", id="web"}', values: 500x20}
    alert_rule_test:
      - alertname: BerthOutputDropped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: bad, id: web, severity: warning}
            exp_annotations:
              summary: Output of web was dropped for lack of room.
