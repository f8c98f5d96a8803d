# Installs berth on each node, and then labels the node as ready for it.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: berth-installer
spec:
  selector:
    matchLabels: {app: berth-installer}
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson .Values.maxUnavailable }}}
  template:
    metadata:
      labels: {app: berth-installer}
    spec:
      {{- include "berth.onNodes" . | nindent 6 }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      serviceAccountName: berth-installer
      initContainers:
        - name: install
          {{- include "berth.image" . | nindent 10 }}
          command: [sh, /opt/berth/install-node.sh]
          securityContext: {privileged: true}
          env:
            - {name: BERTH_BIN_DIR, value: {{ quote .Values.binDir }}}
            - {name: BERTH_REMOVE, value: ""}
            - {name: BERTH_SETTINGS, value: {{ toJson .Values.settings }}}
            - {name: CONTAINERD_CONFIG, value: {{ quote .Values.containerd.config }}}
            - {name: CONTAINERD_RESTART, value: {{ quote .Values.containerd.restart }}}
        - name: label
          {{- include "berth.kubectl" . | nindent 10 }}
          args: [label, --overwrite, node, $(NODE), berth.local/ready=true]
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount}
      containers:
        - name: done
          {{- include "berth.image" . | nindent 10 }}
          command: [sleep, infinity]
          securityContext: {runAsUser: 65534, allowPrivilegeEscalation: false}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
      volumes:
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token}
              - configMap: {name: kube-root-ca.crt}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: berth-installer
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: berth-installer
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: berth-installer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: berth-installer}
subjects:
  - {kind: ServiceAccount, name: berth-installer, namespace: {{ quote .Release.Namespace }}}
