# Two nodes of eight GPUs: kubectl apply -f launch/kubernetes.yaml
# Give an image that has arcring installed and this repository in /arcring, and a storage class that nodes can share.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: arcring-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
# Gives pod N the name arcring-N.arcring.
apiVersion: v1
kind: Service
metadata:
  name: arcring
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: arcring
---
apiVersion: batch/v1
kind: Job
metadata:
  name: arcring
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 6
  podReplacementPolicy: Failed
  # Preemptions do not count towards backoffLimit.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: Ignore
        onExitCodes:
          operator: In
          values: [75]
  template:
    spec:
      subdomain: arcring
      restartPolicy: Never
      terminationGracePeriodSeconds: 120
      containers:
        - name: train
          image: YOUR-IMAGE
          command: [/arcring/launch/multinode.sh, /runs/first]
          args: [--save-every-minutes, "5"]
          env:
            - name: NNODES
              value: "2"
            - name: MASTER_ADDR
              value: arcring-0.arcring
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: NODE_ADDR
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          resources:
            limits:
              nvidia.com/gpu: "8"
          volumeMounts:
            - name: runs
              mountPath: /runs
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: runs
          persistentVolumeClaim:
            claimName: arcring-runs
        - name: shared-memory # NCCL needs more than the default 64 MB.
          emptyDir:
            medium: Memory
