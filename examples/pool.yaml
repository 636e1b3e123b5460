# Optional. Once there is a pool, a Service may only ask for addresses in one.
apiVersion: penstock.dev/v1alpha1
kind: AddressPool
metadata:
  name: lan
spec:
  addresses:
    - 192.0.2.200-192.0.2.220
    - 2001:db8::200/120
