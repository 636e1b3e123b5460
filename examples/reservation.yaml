# In a cluster: holds a free address for a namespace, so that DNS can point at it before the
# Service exists. The Service gets it by asking, with `loadBalancerIP: 192.0.2.220`.
apiVersion: penstock.dev/v1alpha1
kind: AddressReservation
metadata:
  name: 192.0.2.220
spec:
  namespace: shop
