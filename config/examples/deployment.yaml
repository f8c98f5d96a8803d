apiVersion: apps/v1
kind: Deployment
metadata:
  name: db
spec:
  selector:
    matchLabels: {app: db}
  strategy:
    # On a full cluster, the old pod has to give up its CPU before the new one can be scheduled.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      labels: {app: db}
    spec:
      runtimeClassName: berth
      terminationGracePeriodSeconds: 1
      containers:
        - name: db
          image: busybox
          command: [sh, -c, 'echo "on CPU $BERTH_CPUS"; exec sleep 86400']
          resources:
            requests: {cpu: "1"}
            limits: {berth.local/cores: "1"}
