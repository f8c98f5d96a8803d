# The device plugin and the metrics. They run under berth, and so stay off reserved CPUs.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: berth
spec:
  selector:
    matchLabels: {app: berth}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {app: berth}
      {{- if .Values.metrics.enabled }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: {{ quote .Values.metrics.port }}
      {{- end }}
    spec:
      {{- include "berth.onNodes" . | nindent 6 }}
      nodeSelector: {berth.local/ready: "true"}
      runtimeClassName: berth
      containers:
        - name: device-plugin
          {{- include "berth.image" . | nindent 10 }}
          command: [sh, /opt/berth/run-on-node.sh, device-plugin, --kubelet-dir, {{ quote .Values.kubeletDir }}]
          securityContext: {privileged: true}
          resources:
            requests: {cpu: 5m, memory: 16Mi}
        {{- if .Values.metrics.enabled }}
        - name: metrics
          {{- include "berth.image" . | nindent 10 }}
          command: [sh, /opt/berth/run-on-node.sh, metrics, --listen, ":{{ .Values.metrics.port }}"]
          securityContext: {privileged: true}
          ports:
            - {name: metrics, containerPort: {{ .Values.metrics.port }}}
          resources:
            requests: {cpu: 5m, memory: 16Mi}
        {{- end }}
