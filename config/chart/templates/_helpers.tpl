{{- define "berth.image" -}}
image: {{ .Values.image | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
{{- end }}

{{- define "berth.kubectl" -}}
image: {{ .Values.kubectlImage | quote }}
imagePullPolicy: {{ .Values.imagePullPolicy }}
command: [kubectl]
securityContext: {runAsUser: 65534, allowPrivilegeEscalation: false}
{{- end }}

{{/* What both DaemonSets' pods have. */}}
{{- define "berth.onNodes" -}}
hostPID: true
automountServiceAccountToken: false
priorityClassName: system-node-critical
terminationGracePeriodSeconds: 1
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}
