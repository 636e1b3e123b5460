# The addresses that Services may have: put in free ones of your nodes' network. A cluster needs a
# pool. With files it is optional.
apiVersion: penstock.dev/v1alpha1
kind: AddressPool
metadata:
  name: lan
spec:
  addresses:
    - 192.0.2.200-192.0.2.220
    - 2001:db8::200/120
