# Installs Penstock without Helm: kubectl apply -f penstock.yaml
# Rendered from chart/ by `UPDATE_DOCS=1 cargo xtask test plain_manifests`.
---
# Source: penstock/templates/agent-rbac.yaml
# The agent only reads.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: penstock-agent
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: agent
---
# Source: penstock/templates/controller-rbac.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: penstock-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: controller
---
# Source: penstock/templates/secrets.yaml
# The controller fills these. They name no data, so an upgrade leaves theirs alone.
apiVersion: v1
kind: Secret
metadata:
  name: penstock-key
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: controller
type: Opaque
---
# Source: penstock/templates/secrets.yaml
apiVersion: v1
kind: Secret
metadata:
  name: penstock-webhook
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: controller
type: Opaque
---
# Source: penstock/templates/crds.yaml
# Generated from lb-userspace/src/model by `UPDATE_DOCS=1 cargo test --workspace --exclude lb-ebpf --lib crds`.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: addresspools.penstock.dev
spec:
  group: penstock.dev
  names:
    categories:
    - penstock
    kind: AddressPool
    plural: addresspools
    singular: addresspool
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.addresses
      name: Addresses
      type: string
    - jsonPath: .spec.internal
      name: Internal
      type: boolean
    - jsonPath: .spec.automatic
      name: Automatic
      type: boolean
    - jsonPath: .status.used
      name: Used
      type: integer
    - jsonPath: .status.free
      name: Free
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.nodeAddresses
      name: Nodes
      priority: 1
      type: string
    - jsonPath: .spec.announce
      name: Announce
      priority: 1
      type: string
    - jsonPath: .status.problem
      name: Problem
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Addresses that Penstock may give to Services of type LoadBalancer.
        properties:
          spec:
            properties:
              addresses:
                description: CIDRs and first-last ranges, of either family.
                items:
                  maxLength: 100
                  type: string
                  x-kubernetes-validations:
                  - message: write a CIDR such as 192.0.2.200/29, or a range such as 192.0.2.200-192.0.2.220
                    rule: >-
                      isCIDR(self) || (self.split('-', 3).size() == 2 && isIP(self.split('-',
                      2)[0].trim()) && isIP(self.split('-', 2)[1].trim()) && self.split('-',
                      2)[0].contains(':') == self.split('-', 2)[1].contains(':'))
                maxItems: 256
                minItems: 1
                type: array
              aliases:
                description: >-
                  What else a Service may call it, such as an OCI subnet's OCID or an OpenStack
                  class.
                items:
                  minLength: 1
                  type: string
                type: array
              announce:
                default: Auto
                description: >-
                  Layer2 has one node answer ARP and NDP for each address. Routed leaves it to
                  the network's routes. Auto is Layer2 for an address on the nodes' subnet, and
                  otherwise Routed.
                enum:
                - Auto
                - Layer2
                - Routed
                type: string
              automatic:
                default: true
                description: If false, only Services that ask for the pool or one of its addresses get one.
                type: boolean
              internal:
                default: false
                description: Services that are annotated as internal take only such pools.
                type: boolean
              namespaces:
                description: The namespaces whose Services may use it. Unset, all.
                items:
                  pattern: ^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$
                  type: string
                minItems: 1
                type: array
              nodeAddresses:
                description: Makes the nodes' own addresses of this type the VIPs.
                enum:
                - InternalIP
                - ExternalIP
                type: string
              replies:
                description: >-
                  EntryNode sends replies back through a node that receives the address's
                  traffic, for networks with port security. Unset or Direct, they leave from the backend's
                  node.
                enum:
                - Direct
                - EntryNode
                type: string
              reservedPorts:
                description: >-
                  Ports and first-last ranges of the nodes' addresses that no Service may take.
                  Unset, those of SSH, Kubernetes, common CNIs and Penstock, and all from 30000 up.
                items:
                  pattern: ^[0-9]{1,5}(-[0-9]{1,5})?$
                  x-kubernetes-int-or-string: true
                type: array
            type: object
            x-kubernetes-validations:
            - message: set either addresses or nodeAddresses
              rule: has(self.addresses) != has(self.nodeAddresses)
            - message: reservedPorts needs nodeAddresses
              rule: has(self.nodeAddresses) || !has(self.reservedPorts)
          status:
            properties:
              free:
                description: How many it can still give, up to 2^53.
                format: int64
                type: integer
              problem:
                description: Why its latest version is not in use.
                type: string
              used:
                description: >-
                  How many of its addresses are taken. For nodeAddresses, how many Services use
                  it.
                format: int64
                type: integer
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
# Source: penstock/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: addressreservations.penstock.dev
spec:
  group: penstock.dev
  names:
    categories:
    - penstock
    kind: AddressReservation
    plural: addressreservations
    shortNames:
    - reservation
    - reservations
    singular: addressreservation
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.namespace
      name: Namespace
      type: string
    - jsonPath: .spec.services[0].name
      name: Service
      type: string
    - jsonPath: .spec.pool
      name: Pool
      type: string
    - jsonPath: .spec.permanent
      name: Permanent
      type: boolean
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: >-
          An address that belongs to a namespace. The controller makes one for each
          address that it gives out. Make one yourself to hold an address before its Service
          exists.
        properties:
          metadata:
            properties:
              name:
                maxLength: 140
                type: string
            type: object
          spec:
            properties:
              namespace:
                description: Only Services of this namespace can have the address, and only by asking for it.
                pattern: ^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$
                type: string
                x-kubernetes-validations:
                - message: delete the reservation and make another
                  rule: self == oldSelf
              nodeAddresses:
                description: The nodes' addresses that it stands for. Written by the controller.
                items:
                  type: string
                type: array
              permanent:
                default: true
                description: It outlives its Services, unless one says keep-floatingip "false".
                type: boolean
              pool:
                description: The pool that it came from. Written by the controller.
                type: string
              services:
                description: The Services that have it. Written by the controller.
                items:
                  description: A Service that has the address.
                  properties:
                    asked:
                      description: The pools that the Service named when it got the address.
                      type: string
                    internal:
                      description: The Service got the address as an internal one.
                      type: boolean
                    keep:
                      description: The address is to outlive this Service.
                      type: boolean
                    name:
                      type: string
                    ports:
                      items:
                        pattern: ^[0-9]{1,5}/(TCP|UDP|SCTP)$
                        type: string
                      type: array
                  required:
                  - name
                  type: object
                type: array
            required:
            - namespace
            type: object
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: >-
            name it by its address in the shortest form, such as 192.0.2.200, or
            2001-db8--200 for 2001:db8::200
          rule: >-
            self.metadata.name.startsWith('nodes.') ||
            (isIP(self.metadata.name.replace('-', ':')) && (self.metadata.name.endsWith('--0') ||
            ip.isCanonical(self.metadata.name.replace('-', ':'))))
    served: true
    storage: true
---
# Source: penstock/templates/crds.yaml
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: securitygroups.penstock.dev
spec:
  group: penstock.dev
  names:
    categories:
    - penstock
    kind: SecurityGroup
    plural: securitygroups
    singular: securitygroup
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.aliases
      name: Aliases
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: Who may connect to the Services that name it.
        properties:
          spec:
            properties:
              aliases:
                description: What else a Service may call it, such as the OCID that it had in a cloud.
                items:
                  minLength: 1
                  type: string
                type: array
              rules:
                description: A client is admitted if any rule admits it.
                items:
                  properties:
                    cidrs:
                      items:
                        format: cidr
                        type: string
                      minItems: 1
                      type: array
                    description:
                      type: string
                    ports:
                      description: Ports and first-last ranges. Unset, all.
                      items:
                        maximum: 65535.0
                        minimum: 1.0
                        pattern: ^[0-9]{1,5}(-[0-9]{1,5})?$
                        x-kubernetes-int-or-string: true
                      minItems: 1
                      type: array
                    protocols:
                      description: Unset, all.
                      items:
                        enum:
                        - TCP
                        - UDP
                        - SCTP
                        - tcp
                        - udp
                        - sctp
                        type: string
                      minItems: 1
                      type: array
                  required:
                  - cidrs
                  type: object
                type: array
            required:
            - rules
            type: object
        required:
        - spec
        type: object
    served: true
    storage: true
---
# Source: penstock/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: penstock-agent
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: agent
rules:
  - apiGroups: [""]
    resources: [services, nodes]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  - apiGroups: [penstock.dev]
    resources: [addresspools, addressreservations, securitygroups]
    verbs: [list, watch]
---
# Source: penstock/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: penstock-controller
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: controller
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [services/status, pods/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [penstock.dev]
    resources: [securitygroups]
    verbs: [list, watch]
  - apiGroups: [penstock.dev]
    resources: [addresspools]
    verbs: [get, list, watch]
  - apiGroups: [penstock.dev]
    resources: [addresspools/status]
    verbs: [patch]
  - apiGroups: [penstock.dev]
    resources: [addressreservations]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [penstock]
    verbs: [get, list, watch, patch]
---
# Source: penstock/templates/agent-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: penstock-agent
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: penstock-agent
subjects:
  - kind: ServiceAccount
    name: penstock-agent
    namespace: kube-system
---
# Source: penstock/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: penstock-controller
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: penstock-controller
subjects:
  - kind: ServiceAccount
    name: penstock-controller
    namespace: kube-system
---
# Source: penstock/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: penstock-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: controller
rules:
  # `create` cannot be limited to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [penstock]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [penstock-key, penstock-webhook]
    verbs: [get, list, watch, patch]
---
# Source: penstock/templates/controller-rbac.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: penstock-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: controller
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: penstock-controller
subjects:
  - kind: ServiceAccount
    name: penstock-controller
    namespace: kube-system
---
# Source: penstock/templates/webhook.yaml
apiVersion: v1
kind: Service
metadata:
  name: penstock-webhook
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: controller
spec:
  selector:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: controller
  ports:
    - {name: https, port: 443, targetPort: 7683}
---
# Source: penstock/templates/agent.yaml
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: penstock-agent
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: agent
spec:
  updateStrategy:
    type: RollingUpdate
    # A node has room for one agent. Its programs go on forwarding between the two.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      app.kubernetes.io/name: penstock
      app.kubernetes.io/component: agent
  template:
    metadata:
      labels:
        app.kubernetes.io/name: penstock
        app.kubernetes.io/component: agent
    spec:
      serviceAccountName: penstock-agent
      priorityClassName: system-node-critical
      hostNetwork: true
      # A Service named `penstock` would otherwise set variables that are taken for flags.
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: agent
          image: "localhost/penstock:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - agent
            - --in-cluster
            - --key-file=/etc/penstock/key
            - --metrics-addr=[::]:7682
            - --tunnel-port=7680
            - --membership-port=7681
            - --attach=auto
          env:
            - name: PENSTOCK_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: PENSTOCK_ROUTE_TABLE, value: "7680"}
          ports:
            - {name: metrics, containerPort: 7682}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
          resources:
            requests:
              cpu: 50m
              memory: 256Mi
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
            - {name: state, mountPath: /var/lib/penstock}
            - {name: key, mountPath: /etc/penstock, readOnly: true}
      volumes:
        - name: bpffs
          hostPath: {path: "/sys/fs/bpf", type: Directory}
        - name: state
          hostPath: {path: "/var/lib/penstock", type: DirectoryOrCreate}
        - name: key
          secret:
            secretName: penstock-key
            defaultMode: 0400
            # Naming the item makes the kubelet wait until the controller has written it.
            items:
              - {key: key, path: key}
---
# Source: penstock/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: penstock-controller
  namespace: kube-system
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: controller
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: penstock
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels:
        app.kubernetes.io/name: penstock
        app.kubernetes.io/component: controller
    spec:
      serviceAccountName: penstock-controller
      priorityClassName: system-cluster-critical
      # It looks up no name but `apiServer.host`, for which the cluster's own DNS may be too late.
      dnsPolicy: Default
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - effect: NoSchedule
          key: node-role.kubernetes.io/control-plane
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: penstock
                    app.kubernetes.io/component: controller
      containers:
        - name: controller
          image: "localhost/penstock:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - controller
            - --metrics-addr=[::]:7682
            - --webhook-addr=[::]:7683
            - --membership-port=7681
            - --default-class=true
          ports:
            - {name: metrics, containerPort: 7682}
            - {name: webhook, containerPort: 7683}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 5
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
---
# Source: penstock/templates/webhook.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: penstock
  labels:
    app.kubernetes.io/name: penstock
    app.kubernetes.io/component: controller
webhooks:
  - name: readiness-gate.penstock.dev
    admissionReviewVersions: [v1]
    # The controller adds the caBundle.
    clientConfig:
      service:
        name: penstock-webhook
        namespace: kube-system
        path: /inject
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
    namespaceSelector:
      matchLabels:
        loadbalancer.oci.oraclecloud.com/pod-readiness-gate-inject: enabled
      # Penstock's own pods must never wait for Penstock.
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: NotIn
          values: ["kube-system"]
    # Without the controller, a pod gets no gate, rather than not being created.
    failurePolicy: Ignore
    timeoutSeconds: 3
    sideEffects: None
