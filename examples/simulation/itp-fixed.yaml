# The ten ITP tenants on 2,000 GPUs. Each has a fixed share, about in proportion to its GPU hours,
# and never less than its largest job.
partitions:
  - name: default
    nodesortpolicy: {type: binpacking}
    queues:
      - name: root
        submitacl: "*"
        queues:
          - {name: cluster01, resources: {max: {gpu: 64}}}
          - {name: cluster02, resources: {max: {gpu: 144}}}
          - {name: cluster03, resources: {max: {gpu: 200}}}
          - {name: cluster04, resources: {max: {gpu: 832}}}
          - {name: cluster05, resources: {max: {gpu: 24}}}
          - {name: cluster06, resources: {max: {gpu: 144}}}
          - {name: cluster07, resources: {max: {gpu: 440}}}
          - {name: cluster08, resources: {max: {gpu: 80}}}
          - {name: cluster09, resources: {max: {gpu: 56}}}
          - {name: cluster10, resources: {max: {gpu: 16}}}
