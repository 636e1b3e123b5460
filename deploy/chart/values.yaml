image:
  # `cargo xtask package` makes the image. Import it on each node, or push it and name it here.
  repository: localhost/penstock
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# Serve Services that have no loadBalancerClass. Turn this off beside another load balancer:
# Penstock then serves only the class penstock.dev/lb.
defaultClass: true

# Where Penstock's pods find the API server. Empty means the Service `kubernetes`, which needs
# kube-proxy or something in its place.
apiServer:
  host: ""
  port: 6443

# Where the pods serve metrics, probes and the webhook.
listenAddress: "[::]"

# The agent uses these on every node. Nodes must reach each other on the first two.
ports:
  # UDP: packets on their way to a backend's node.
  tunnel: 7680
  # UDP: agents among themselves. TCP: the controller and `penstock doctor` ask an agent.
  membership: 7681
  # TCP: /metrics, /healthz and /readyz.
  metrics: 7682

agent:
  # The devices by which clients and other nodes reach a node. Empty finds them from its addresses
  # and routes.
  interfaces: []
  # auto, native (XDP in the driver) or tc.
  attach: auto
  # More flags for `penstock agent`.
  extraArgs: []
  # The node's directory for the agent's socket and saved state.
  stateDir: /var/lib/penstock
  # Where the node has a bpffs mounted. systemd mounts one here.
  bpffs: /sys/fs/bpf
  # The kernel charges the maps to the agent that made them. A memory limit must leave room for them.
  resources:
    requests: {cpu: 50m, memory: 256Mi}
  # A pod on a node with no agent gets no traffic.
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  podAnnotations: {}

# See docs/bgp.md.
bgp:
  # The kernel's table in which the agent keeps a route to each routed VIP that its node advertises.
  # FRR on the nodes needs 254, the main table.
  routeTable: 7680
  # Runs BIRD 2 in the agent's pod, to export that table. Leave it off where the nodes run a routing
  # daemon already, the CNI's included.
  sidecar:
    enabled: false
    # An image of your choice, and BIRD's name or path in it.
    image: ""
    program: bird
    # The nodes' AS.
    asn: 64513
    # Such as {address: 192.0.2.1, asn: 64512}. Each carries the VIPs of its address's family. A node
    # peers with those on its own subnets.
    routers: []
    # A Secret whose `bird.conf` takes the place of the chart's, and of the two values above.
    configSecret: ""
    # A limit on the CPU would hold BFD up.
    resources:
      requests: {cpu: 50m, memory: 32Mi}

controller:
  # One leads and writes. All serve the webhook.
  replicas: 2
  # More flags for `penstock controller`.
  extraArgs: []
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - key: node-role.kubernetes.io/control-plane
      effect: NoSchedule
  podAnnotations: {}

# Has the Prometheus Operator scrape the agents and the controller. It needs that operator's CRDs.
podMonitor:
  enabled: false
  interval: 30s
  # Those by which your Prometheus selects its PodMonitors.
  labels: {}

uninstall:
  # How long `helm uninstall` waits for the nodes to be cleaned. It then succeeds all the same, so
  # that a dead node cannot block it. Keep this below Helm's --timeout, which is 5m unless set.
  timeout: 3m
