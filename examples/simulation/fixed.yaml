# Three teams on 32 GPUs. None may use more than its share.
partitions:
  - name: default
    nodesortpolicy: {type: binpacking}
    queues:
      - name: root
        submitacl: "*"
        queues:
          - {name: research, resources: {max: {gpu: 16}}}
          - {name: product, resources: {max: {gpu: 8}}}
          - {name: analytics, resources: {max: {gpu: 8}}}
