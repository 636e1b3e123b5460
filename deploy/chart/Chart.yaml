apiVersion: v2
name: penstock
description: An eBPF load balancer for Services of type LoadBalancer, on clusters with no cloud
type: application
version: 0.1.0
appVersion: 0.1.0
# The first that selects Services by their type.
kubeVersion: ">=1.31.0-0"
keywords: [load-balancer, ebpf, xdp, bare-metal]
