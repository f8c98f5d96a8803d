{{- define "berth.removeHook" -}}
name: berth-remove
annotations:
  helm.sh/hook: pre-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}
# Before Helm deletes anything, this has the installer take berth off each node.
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "berth.removeHook" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: berth-remove
      restartPolicy: Never
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      tolerations: {{ toJson .Values.tolerations }}
      initContainers:
        # It fails, and so nothing changes, while any other pod needs berth.
        - name: check-pods
          {{- include "berth.kubectl" . | nindent 10 }}
          args:
            - get
            - pods
            - --all-namespaces
            - --selector=app!=berth
            - --field-selector=status.phase!=Succeeded,status.phase!=Failed
            - {{ `--output=go-template={{range .items}}{{if eq (print .spec.runtimeClassName) "berth"}}{{template "pods still run under berth; delete them first"}}{{end}}{{end}}` | quote }}
        - name: stop-plugin
          {{- include "berth.kubectl" . | nindent 10 }}
          args: [delete, --ignore-not-found, --wait=false, daemonset/berth, runtimeclass/berth]
        - name: start-removal
          {{- include "berth.kubectl" . | nindent 10 }}
          args:
            - patch
            - daemonset/berth-installer
            - --patch
            - '{"spec":{"template":{"spec":{"initContainers":[{"name":"install","env":[{"name":"BERTH_REMOVE","value":"1"}]}]}}}}'
        - name: await-removal
          {{- include "berth.kubectl" . | nindent 10 }}
          args: [rollout, status, --timeout=1h, daemonset/berth-installer]
      containers:
        - name: unlabel
          {{- include "berth.kubectl" . | nindent 10 }}
          args: [label, nodes, --selector, berth.local/ready, berth.local/ready-]
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "berth.removeHook" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "berth.removeHook" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], resourceNames: [berth], verbs: [delete]}
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [berth, berth-installer]
    verbs: [get, list, watch, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "berth.removeHook" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-remove}
subjects:
  - {kind: ServiceAccount, name: berth-remove, namespace: {{ quote .Release.Namespace }}}
