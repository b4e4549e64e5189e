# A job of a fixed size. Pod 0 hosts the store, and each pod's index is its node rank.
#
#   kubectl create secret generic convoy --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/kubernetes-indexed.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
  ports:
    - name: store
      port: 29400
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 3
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 45 # Longer than --shutdown-timeout.
      containers:
        - name: train
          image: convoy
          imagePullPolicy: IfNotPresent
          args: [--nnodes=2, "--master=train-0.train:29400", --max-restarts=3, mnist/mnist.py]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: CONVOY_TOKEN
              valueFrom:
                secretKeyRef:
                  name: convoy
                  key: token
