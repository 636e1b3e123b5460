# Removes what penstock.yaml installed. The label spares the CRDs, and so pools and addresses.
#
#   kubectl delete -f penstock.yaml -l app.kubernetes.io/name=penstock
#   kubectl apply -f uninstall.yaml
#   kubectl -n kube-system wait --for=condition=Complete --timeout=5m job/penstock-uninstall
#   kubectl delete -f uninstall.yaml
#
# Rendered from chart/ by `UPDATE_DOCS=1 cargo xtask test plain_manifests`.
---
# Source: penstock/templates/uninstall-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: penstock-uninstall
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: uninstall
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
---
# Source: penstock/templates/uninstall-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: penstock-uninstall
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: uninstall
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [list, patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  - apiGroups: [""]
    resources: [services/status, pods/status]
    verbs: [patch]
---
# Source: penstock/templates/uninstall-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: penstock-uninstall
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: uninstall
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: penstock-uninstall
subjects:
  - kind: ServiceAccount
    name: penstock-uninstall
    namespace: kube-system
---
# Source: penstock/templates/uninstall-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: penstock-uninstall
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: uninstall
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
rules:
  # `create` cannot be limited to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [penstock]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [apps]
    resources: [daemonsets]
    resourceNames: [penstock-cleanup]
    verbs: [get]
---
# Source: penstock/templates/uninstall-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: penstock-uninstall
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: uninstall
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: penstock-uninstall
subjects:
  - kind: ServiceAccount
    name: penstock-uninstall
    namespace: kube-system
---
# Source: penstock/templates/uninstall.yaml
# Removes the programs, routes and files from each node, once its agent has ended.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: penstock-cleanup
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: cleanup
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "2"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: penstock
      app.kubernetes.io/component: cleanup
  template:
    metadata:
      labels:
        app.kubernetes.io/name: penstock
        app.kubernetes.io/component: cleanup
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      hostNetwork: true
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      initContainers:
        - name: cleanup
          image: "localhost/penstock:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [cleanup, --wait=2m, "--state-dir=/host/penstock"]
          resources:
            requests: {cpu: 10m, memory: 16Mi}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add: [NET_ADMIN, NET_RAW, BPF, PERFMON]
            seccompProfile:
              type: RuntimeDefault
            # The runtimes' own AppArmor and SELinux rules forbid pinning below /sys/fs/bpf.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: bpffs, mountPath: /sys/fs/bpf}
            - {name: above-state, mountPath: /host}
      # A DaemonSet's pod cannot finish. That this one runs says that the node is clean.
      containers:
        - name: done
          image: "localhost/penstock:0.1.0"
          imagePullPolicy: IfNotPresent
          args: [pause]
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
      volumes:
        - name: bpffs
          hostPath: {path: "/sys/fs/bpf", type: Directory}
        # A mount point could not be removed.
        - name: above-state
          hostPath: {path: "/var/lib", type: Directory}
---
# Source: penstock/templates/uninstall.yaml
# Lets go of Services and pods, and waits for the DaemonSet above.
apiVersion: batch/v1
kind: Job
metadata:
  name: penstock-uninstall
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: uninstall
  annotations:
    helm.sh/hook: post-delete
    helm.sh/hook-weight: "3"
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 3
  template:
    metadata:
      labels:
        app.kubernetes.io/name: penstock
        app.kubernetes.io/component: uninstall
    spec:
      serviceAccountName: penstock-uninstall
      restartPolicy: Never
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - effect: NoSchedule
          key: node-role.kubernetes.io/control-plane
      containers:
        - name: uninstall
          image: "localhost/penstock:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - uninstall
            - --default-class=true
            - --await-cleanup=3m
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          terminationMessagePolicy: FallbackToLogsOnError
