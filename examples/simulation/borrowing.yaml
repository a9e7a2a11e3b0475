# The shares of fixed.yaml as guarantees. A team may use any idle GPU, and gives it back
# when another has waited five minutes for its own share.
partitions:
  - name: default
    nodesortpolicy: {type: binpacking}
    queues:
      - name: root
        submitacl: "*"
        properties: {preemption.delay: 5m}
        queues:
          - {name: research, resources: {guaranteed: {gpu: 16}}}
          - {name: product, resources: {guaranteed: {gpu: 8}}}
          - {name: analytics, resources: {guaranteed: {gpu: 8}}}
