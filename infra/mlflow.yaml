# An MLflow server with a password, on PostgreSQL. docs/kubernetes.md has the steps and the Secret.
#
# The policies come first, so that no pod is ever up without them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: mlflow-postgres}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mlflow-postgres}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 5432}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: mlflow}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: mlflow}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  policyTypes: [Ingress]
  ingress:
    # A job's driver runs on the head, and nothing else writes to MLflow.
    - ports: [{port: 5000}]
      from:
        - podSelector:
            matchLabels: {ray.io/node-type: head}
---
apiVersion: v1
kind: Service
metadata: {name: mlflow-postgres}
spec:
  type: ClusterIP
  clusterIP: None
  selector: {app.kubernetes.io/name: mlflow-postgres}
  ports: [{port: 5432}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: mlflow-postgres}
spec:
  serviceName: mlflow-postgres
  selector:
    matchLabels: {app.kubernetes.io/name: mlflow-postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mlflow-postgres}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999 # the image's `postgres`
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:15-bookworm
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          env:
            - {name: POSTGRES_USER, value: mlflow}
            - {name: POSTGRES_DB, value: mlflow}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow, key: database-password}
            # By default loopback needs no password, and a forwarded port arrives on loopback.
            - {name: POSTGRES_INITDB_ARGS, value: --auth-host=scram-sha-256}
            # initdb wants an empty folder, and the root of a volume may hold lost+found.
            - {name: PGDATA, value: /var/lib/postgresql/data/cluster}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=mlflow]
          resources:
            requests: {cpu: 250m}
            limits: {memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: mlflow}
data:
  auth.ini: |
    [mlflow]
    database_uri = postgresql+psycopg://mlflow@mlflow-postgres:5432/mlflow
    admin_username = admin
    default_permission = READ
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: mlflow-artifacts}
spec:
  accessModes: [ReadWriteOnce]
  # Each finished run stores its model here, unless it sets tracking.log_model: false. One of 7B
  # weights takes 28 GB.
  resources:
    requests: {storage: 300Gi}
---
apiVersion: v1
kind: Service
metadata: {name: mlflow}
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: mlflow}
  ports: [{port: 5000}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: mlflow}
spec:
  # Only one node at a time can mount the artifacts.
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: mlflow}
  template:
    metadata:
      labels: {app.kubernetes.io/name: mlflow}
    spec:
      automountServiceAccountToken: false
      # Kubernetes would set MLFLOW_PORT to the Service's address, and MLflow reads that variable.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: mlflow
          image: samestep-mlflow:0.1.0
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          command:
            - mlflow
            - server
            - --app-name=basic-auth
            - --host=0.0.0.0
            - --port=5000
            - --workers=2
            - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*
            - --backend-store-uri=postgresql+psycopg://mlflow@mlflow-postgres:5432/mlflow
            - --serve-artifacts
            - --artifacts-destination=/var/lib/mlflow
          env:
            # The database's driver reads this, so no URI and no command line holds the password.
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow, key: database-password}
            - name: MLFLOW_AUTH_ADMIN_PASSWORD
              valueFrom:
                secretKeyRef: {name: mlflow, key: admin-password}
            - name: MLFLOW_FLASK_SERVER_SECRET_KEY
              valueFrom:
                secretKeyRef: {name: mlflow, key: csrf-key}
            - {name: MLFLOW_AUTH_CONFIG_PATH, value: /etc/mlflow/auth.ini}
            - {name: MLFLOW_DISABLE_TELEMETRY, value: "true"}
            - {name: MLFLOW_ENABLE_AI_GATEWAY, value: "false"}
            - {name: MLFLOW_SERVER_ENABLE_JOB_EXECUTION, value: "false"}
            # MLflow's Assistant runs commands for clients on loopback, as those of a forwarded port
            # are. This confines it to Docker, which the image lacks.
            - {name: MLFLOW_ENABLE_ASSISTANT_SANDBOX, value: "true"}
          readinessProbe:
            httpGet: {path: /health, port: 5000}
          resources:
            requests: {cpu: 500m}
            limits: {memory: 3Gi}
          volumeMounts:
            - {name: settings, mountPath: /etc/mlflow, readOnly: true}
            - {name: artifacts, mountPath: /var/lib/mlflow}
      volumes:
        - name: settings
          configMap: {name: mlflow}
        - name: artifacts
          persistentVolumeClaim: {claimName: mlflow-artifacts}
