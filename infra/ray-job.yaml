# One job, on a Ray cluster that lives as long as the job does. Put your bucket in place of
# my-bucket. The cluster and its policies are those of ray-cluster.yaml, which explains them.
apiVersion: v1
kind: ConfigMap
metadata: {name: pretrain}
data:
  pretrain.yaml: |
    output: s3://my-bucket/runs
    task: {type: masked_lm}
    data:
      train: s3://my-bucket/corpus
      valid: 0.001
      max_length: 512
    tokenizer: {train: bpe, size: 32768}
    model: {architecture: modernbert}
    batch: {tokens: 262144}
    train: {steps: 20000}
    cluster: {workers: [1, 8]}
---
# KubeRay names the cluster anew for each attempt, so the policies go by a label of ours.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: pretrain-peers}
spec:
  podSelector:
    matchLabels: {samestep/cluster: pretrain}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {samestep/cluster: pretrain}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: pretrain-dashboard}
spec:
  podSelector:
    matchLabels: {samestep/cluster: pretrain, ray.io/node-type: head}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8265}]
      from:
        # KubeRay's operator. Helm and kustomize give it this label, but differ in the others.
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: [default, kuberay, kuberay-system, ray-system]
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
---
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: pretrain}
spec:
  entrypoint: samestep run /etc/samestep/pretrain.yaml
  # By default `ray job stop` kills a job 3 seconds after it has asked it to stop.
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  # Each further attempt gets a new cluster, and resumes from the last checkpoint in the bucket.
  backoffLimit: 10
  # The operator submits the job and polls it. By default a pod would follow the job's log, and
  # KubeRay would delete a healthy cluster once that pod had lost its connection and ended.
  submissionMode: HTTPMode
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: &member
          labels: {samestep/cluster: pretrain}
        spec:
          securityContext: &non-root
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: &image samestep:0.1.0
              securityContext: *unprivileged
              envFrom: &s3
                - secretRef: {name: s3}
              env:
                - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
                - {name: MLFLOW_TRACKING_USERNAME, value: admin}
                - name: MLFLOW_TRACKING_PASSWORD
                  valueFrom:
                    secretKeyRef: {name: mlflow, key: admin-password}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
                - {name: job, mountPath: /etc/samestep, readOnly: true}
          volumes:
            - name: job
              configMap: {name: pretrain}
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata: *member
          spec:
            automountServiceAccountToken: false
            securityContext: *non-root
            containers:
              - name: ray
                image: *image
                securityContext: *unprivileged
                envFrom: *s3
                resources:
                  limits: {cpu: "8", memory: 16Gi}
                volumeMounts: &shm
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 8Gi}
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata: *member
          spec:
            automountServiceAccountToken: false
            securityContext: *non-root
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                securityContext: *unprivileged
                envFrom: *s3
                resources:
                  limits: {cpu: "6", memory: 48Gi, nvidia.com/gpu: "1"}
                volumeMounts: *shm
            volumes:
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 24Gi}
