# As it might be written for a cluster on OpenStack, with nothing of Penstock's in it.
apiVersion: v1
kind: Service
metadata:
  name: octavia
  annotations:
    service.beta.kubernetes.io/openstack-internal-load-balancer: "false"
    loadbalancer.openstack.org/floating-network-id: "5d1e0c7a-30b2-4f4e-9a55-0c1f6b7e2d90"
    loadbalancer.openstack.org/flavor-id: "small"
    loadbalancer.openstack.org/lb-method: "ROUND_ROBIN"
    loadbalancer.openstack.org/connection-limit: "5000"
    loadbalancer.openstack.org/enable-health-monitor: "true"
    loadbalancer.openstack.org/timeout-client-data: "90000"
    loadbalancer.openstack.org/timeout-member-data: "90000"
spec:
  type: LoadBalancer
  selector:
    app: web
  ports:
    - port: 80
      targetPort: 8080
