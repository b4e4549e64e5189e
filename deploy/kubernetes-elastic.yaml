# A job of 2 to 8 nodes on etcd. It goes on when pods are evicted, and takes in their replacements.
#
#   kubectl apply -f deploy/kubernetes-elastic.yaml
#   kubectl patch job elastic -p '{"spec": {"parallelism": 6}}'
#
# The example has no checkpoint, so it begins anew if all pods are lost at once: give your own
# script a volume to resume from. Remove a node by deleting its pod. After `convoy drain` it would
# exit with 0, and Kubernetes starts no more pods for a Job once one has succeeded.
#
# This etcd has one member, no disk and no login, and only the job's pods may reach it. For a long
# run, use a cluster of three with TLS.
apiVersion: v1
kind: Service
metadata:
  name: etcd
spec:
  selector:
    app: convoy-etcd
  ports:
    - name: client
      port: 2379
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: etcd
spec:
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: convoy-etcd
  template:
    metadata:
      labels:
        app: convoy-etcd
    spec:
      enableServiceLinks: false # etcd would read ETCD_PORT and the like as its own settings.
      containers:
        - name: etcd
          image: etcd # Put your registry's image of etcd 3.4 or later here.
          command:
            - etcd
            - --data-dir=/data
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://etcd:2379
            - --auto-compaction-retention=1h
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        - name: data
          emptyDir: {}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: etcd
spec:
  podSelector:
    matchLabels:
      app: convoy-etcd
  ingress:
    - from:
        - podSelector:
            matchLabels:
              job-name: elastic
---
apiVersion: batch/v1
kind: Job
metadata:
  name: elastic
spec:
  # Without `completions`, the Job is complete once its pods have ended and one has succeeded.
  parallelism: 4
  backoffLimit: 6
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 45 # Longer than --shutdown-timeout.
      containers:
        - name: train
          image: convoy
          imagePullPolicy: IfNotPresent
          args: ["--nnodes=2:8", "--master=etcd://etcd:2379", --job-id=elastic, mnist/mnist.py]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
