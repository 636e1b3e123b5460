# The nodes that run an agent. A node needs only a name and an InternalIP.
# With no Node objects at all, an agent is a single node and needs no key.
apiVersion: v1
kind: Node
metadata:
  name: n1
status:
  addresses:
    - {type: InternalIP, address: 192.0.2.11}
    - {type: InternalIP, address: "2001:db8::11"}
---
apiVersion: v1
kind: Node
metadata:
  name: n2
status:
  addresses:
    - {type: InternalIP, address: 192.0.2.12}
    - {type: InternalIP, address: "2001:db8::12"}
---
apiVersion: v1
kind: Node
metadata:
  name: n3
status:
  addresses:
    - {type: InternalIP, address: 192.0.2.13}
    - {type: InternalIP, address: "2001:db8::13"}
