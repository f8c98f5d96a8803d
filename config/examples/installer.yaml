# For a cluster without Helm; config/chart does more.
# Installs berth on every Linux node, and restarts containerd where it adds the handler.
# Build the image with `make image IMAGE=NAME`, push it, and name it in both places below.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: berth-installer
  namespace: kube-system
spec:
  selector:
    matchLabels: {app: berth-installer}
  template:
    metadata:
      labels: {app: berth-installer}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}]
      initContainers:
        - name: install
          image: berth-installer:latest
          securityContext: {privileged: true}
          env:
            - {name: BERTH_BIN_DIR, value: /usr/local/bin}
            - {name: CONTAINERD_CONFIG, value: /etc/containerd/config.toml}
            - {name: CONTAINERD_RESTART, value: systemctl restart containerd}
      containers:
        - name: done
          image: berth-installer:latest
          command: [sleep, infinity]
          securityContext: {runAsUser: 65534, allowPrivilegeEscalation: false}
          resources:
            requests: {cpu: 1m, memory: 8Mi}
      terminationGracePeriodSeconds: 1
