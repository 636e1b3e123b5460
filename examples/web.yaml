# A Service as one would write it for OCI, and the backends that Kubernetes would list for it.
apiVersion: v1
kind: Service
metadata:
  name: web
  annotations:
    oci.oraclecloud.com/load-balancer-type: nlb
    oci-network-load-balancer.oraclecloud.com/backend-policy: FIVE_TUPLE
    oci-network-load-balancer.oraclecloud.com/health-check-interval: "1000"
    oci-network-load-balancer.oraclecloud.com/health-check-timeout: "500"
spec:
  type: LoadBalancer
  loadBalancerIP: 192.0.2.200
  ports:
    - name: http
      port: 80
      targetPort: 8080
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: web
  labels:
    kubernetes.io/service-name: web
addressType: IPv4
ports:
  - name: http
    port: 8080
endpoints:
  - {addresses: [10.244.1.11], nodeName: n1}
  - {addresses: [10.244.2.12], nodeName: n2}
  - {addresses: [10.244.3.13], nodeName: n3}
  - {addresses: [10.244.3.14], nodeName: n3}
