# A standing Ray cluster for `samestep submit`. docs/kubernetes.md has the steps and the Secrets.
#
# The policies come first, so that no pod is ever up without them. Ray's token does not cover
# torch's TCPStore, NCCL or the metrics ports, so only the cluster's own pods may reach those.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: samestep-peers}
spec:
  podSelector:
    matchLabels: {samestep/cluster: samestep}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {samestep/cluster: samestep}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: samestep-dashboard}
spec:
  podSelector:
    matchLabels: {samestep/cluster: samestep, ray.io/node-type: head}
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
kind: RayCluster
metadata: {name: samestep}
spec:
  rayVersion: "2.61.0"
  # KubeRay draws the token, and keeps it in a Secret of the cluster's name.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    # Longer than a restart of the workers takes, so that their pods are still there for it.
    idleTimeoutSeconds: 300
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    serviceType: ClusterIP
    # No task runs on the head. The job's driver does, and it loads torch and the model.
    rayStartParams: {num-cpus: "0"}
    template:
      metadata: &member
        labels: {samestep/cluster: samestep}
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
            # Only the driver writes to MLflow, so the workers do not get its password.
            env:
              - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
              - {name: MLFLOW_TRACKING_USERNAME, value: admin}
              - name: MLFLOW_TRACKING_PASSWORD
                valueFrom:
                  secretKeyRef: {name: mlflow, key: admin-password}
            resources:
              limits: {cpu: "4", memory: 16Gi}
            volumeMounts: &shm
              - {name: shm, mountPath: /dev/shm}
        # Ray's object store takes up to 30% of a pod's memory from /dev/shm, and NCCL needs room
        # beside it. What is in use there counts against the memory limit.
        volumes:
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 8Gi}
  workerGroupSpecs:
    # Tokenizes and masks.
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
              volumeMounts: *shm
          volumes:
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 8Gi}
    # Trains. One pod stays up, so that a job need not ask whether there are GPUs. On nodes with
    # several GPUs, give a pod all of them: between pods NCCL goes through the network.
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
