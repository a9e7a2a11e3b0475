# The shares of itp-fixed.yaml as guarantees. A tenant may use any idle GPU, and gives it back
# when another has waited five minutes for its own share.
partitions:
  - name: default
    nodesortpolicy: {type: binpacking}
    queues:
      - name: root
        submitacl: "*"
        properties: {preemption.delay: 5m}
        queues:
          - {name: cluster01, resources: {guaranteed: {gpu: 64}}}
          - {name: cluster02, resources: {guaranteed: {gpu: 144}}}
          - {name: cluster03, resources: {guaranteed: {gpu: 200}}}
          - {name: cluster04, resources: {guaranteed: {gpu: 832}}}
          - {name: cluster05, resources: {guaranteed: {gpu: 24}}}
          - {name: cluster06, resources: {guaranteed: {gpu: 144}}}
          - {name: cluster07, resources: {guaranteed: {gpu: 440}}}
          - {name: cluster08, resources: {guaranteed: {gpu: 80}}}
          - {name: cluster09, resources: {guaranteed: {gpu: 56}}}
          - {name: cluster10, resources: {guaranteed: {gpu: 16}}}
