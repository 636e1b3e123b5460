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
